"""Checks the engine model against latencies that others measured on real GPUs.

    python benchmarks/measured_gpus.py FOLDER

FOLDER holds `vllm_gpu_latency.csv` (the vLLM rows of silicon_sample.csv in ai-dynamo/aiconfigurator,
Apache-2.0) and `runs/NAME/{meta.json,requests.jsonl}` (from casys-kaist/LLMServingSim, MIT).

The table gives neither scheduler flags nor the statistic behind a latency. This assumes vLLM's defaults,
means, and clients that start together and each send ten requests in turn, the number that
aiconfigurator's own TTFT estimate assumes. Communication costs keep their priors throughout. That number
and `--staggered` were both chosen after errors had been seen with five.
"""

import argparse
import csv
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

from fleettune.core.engines.space import Space
from fleettune.core.record import Config
from fleettune.core.schedule import Requests, Schedule
from fleettune.core.sim.costs import Costs
from fleettune.core.sim.deployment import Deployment
from fleettune.core.sim.facts import deployment_of, simulated_facts
from fleettune.core.sim.fit import fit_costs
from fleettune.core.sim.replay import Replay
from fleettune.core.sim.scheduler import Replica, Request
from fleettune.core.sim.traffic import Traffic
from fleettune.core.spec import Study

Floats = NDArray[np.float64]

REQUESTS_PER_CLIENT = 10
FEWEST_ROWS = 5
DEVIATIONS = np.array([0.25, 0.05])
"""TTFT and TPOT, in logarithms."""
TPOT_LIMITS_MS = (10, 15, 20, 25, 30, 40, 50, 75, 100)
TTFT_LIMITS_MS = (1000, 4000, inf)


def deployment(model: str, gpu: str, config: Config) -> Deployment:
    """As a study would make it, at the memory share that vLLM then had by default."""
    spec = {"model": model, "engine": {"kind": "simulated"}, "hardware": {"gpu": gpu}}
    study = Study.model_validate(spec | {"workload": {"trace": {}}, "slo": {"tpot_ms": 1}})
    return deployment_of(Space(study, simulated_facts(study), 1), {"gpu-memory-utilization": 0.9} | config)


def percent(share: float) -> str:
    return f"{share * 100:.1f}%"


@dataclass(frozen=True)
class Row:
    deployment: Deployment
    prompt_tokens: int
    output_tokens: int
    clients: int
    ttft_ms: float
    tpot_ms: float
    staggered: bool

    @property
    def tp(self) -> int:
        return self.deployment.tensor_parallel

    @property
    def rate_per_gpu(self) -> float:
        return 1000 * self.clients / (self.ttft_ms + self.tpot_ms * (self.output_tokens - 1)) / self.tp


def read_table(path: Path, staggered: bool) -> tuple[dict[str, list[Row]], int]:
    """Rows by model and GPU, and how many were left out because their columns disagree on the GPU count."""
    groups, left_out = defaultdict(list), 0
    for line in csv.DictReader(path.read_text().splitlines()):
        model = line["model_path"].rpartition("/")[2].removesuffix("-FP8") + "-FP8" * bool(line["precision"])
        tp, ep = int(line["tp_size"]), int(line["moe_ep_size"])
        prompt, output = int(line["isl"]), int(line["osl"])
        config: Config = {"tensor-parallel-size": tp, "enable-expert-parallel": ep > 1}
        served = deployment(model, line["system"], config)
        if served.shape.experts and int(line["moe_tp_size"]) * ep != tp:
            left_out += 1
            continue
        latencies_ms = float(line["silicon_ttft_ms"]), float(line["silicon_tpot_ms"])
        row = Row(served, prompt, output, int(line["batch_size"]), *latencies_ms, staggered)
        groups[f"{model}, {served.gpu.name}"].append(row)
    return groups, left_out


def closed_loop(row: Row, costs: Costs) -> Row:
    """The row as the model has it: each client sends its next request when its last one ends."""
    replica = Replica(row.deployment, costs.step_timer(row.deployment))
    overhead_s = float(costs.request_overhead_s(np.array([row.prompt_tokens]))[0])
    unstarted = row.clients - 1 if row.staggered else 0
    sent = [Request(0.0, row.prompt_tokens, row.output_tokens) for _ in range(row.clients - unstarted)]
    added = 0
    while added < len(sent) or replica.running:
        if added < len(sent) and sent[added].arrived_s < replica.run_ends_s:
            replica.add(sent[added])
            added += 1
        else:
            replica.advance(replica.run_ends_s)
        for request in dict.fromkeys(replica.news):
            if request.made == request.output_tokens:
                now_s = request.last_token_s
            elif unstarted:
                now_s, unstarted = request.first_token_s, unstarted - 1
            else:
                continue
            if len(sent) < REQUESTS_PER_CLIENT * row.clients:
                sent.append(Request(now_s + overhead_s, row.prompt_tokens, row.output_tokens))
        replica.news.clear()
    ttft_s = np.mean([request.first_token_s - request.arrived_s for request in sent]) + overhead_s
    decode_s = np.mean([request.last_token_s - request.first_token_s for request in sent])
    return replace(row, ttft_ms=1000 * ttft_s, tpot_ms=1000 * decode_s / (row.output_tokens - 1))


def ratios(rows: Sequence[Row], costs: Costs) -> Floats:
    """Predicted over measured, with columns for TTFT and TPOT."""
    pairs = [(closed_loop(row, costs), row) for row in rows]
    return np.array([(ours.ttft_ms / real.ttft_ms, ours.tpot_ms / real.tpot_ms) for ours, real in pairs])


def fit_rows(rows: Sequence[Row]) -> Costs:
    return fit_costs(lambda costs: (np.log(ratios(rows, costs)) / DEVIATIONS).ravel(), communication=False)


def best_rates(rows: Sequence[Row]) -> Iterator[dict[int, float]]:
    """For each pair of lengths measured at several TPs, and each SLO: the best rate per GPU at each TP."""
    by_lengths = defaultdict(list)
    for row in rows:
        by_lengths[row.prompt_tokens, row.output_tokens].append(row)
    for alike in by_lengths.values():
        if len(tps := sorted({row.tp for row in alike})) < 2:
            continue
        for ttft_ms, tpot_ms in product(TTFT_LIMITS_MS, TPOT_LIMITS_MS):
            passing = [row for row in alike if row.ttft_ms <= ttft_ms and row.tpot_ms <= tpot_ms]
            yield {tp: max((row.rate_per_gpu for row in passing if row.tp == tp), default=0) for tp in tps}


def losses(rows: Sequence[Row], picks: Sequence[int]) -> Floats:
    """The share of the best measured rate that each pick gives up, where some TP holds the SLO."""
    choices = zip(best_rates(rows), picks, strict=True)
    return np.array([1 - real[tp] / max(real.values()) for real, tp in choices if max(real.values())])


def picks_of(rows: Sequence[Row], costs: Costs) -> list[int]:
    """Where the model thinks that nothing holds the SLO, it picks the largest TP."""
    predicted = best_rates([closed_loop(row, costs) for row in rows])
    return [max(rates, key=lambda tp: (rates[tp], tp)) for rates in predicted]


def always(rows: Sequence[Row], tp: int) -> list[int]:
    """Where that TP was not measured, the nearest that was."""
    return [min(rates, key=lambda other: abs(other - tp)) for rates in best_rates(rows)]


def check_table(path: Path, staggered: bool, console: Console) -> None:
    groups, left_out = read_table(path, staggered)
    errors = Table("Model", "Fitted on", "Rows held out", "TPOT error", "TTFT error", title="Median errors")
    choices = Table(
        "Model", "Choice", "SLOs", "Mean loss", "Within 5%", title="Rate per GPU lost by the TP picked"
    )
    pooled, pooled_losses = [], []
    for name, rows in groups.items():
        tps = sorted({row.tp for row in rows})
        fits = {"nothing": (Costs(), rows)}
        for tp in tps:
            if len(seen := [row for row in rows if row.tp == tp]) >= FEWEST_ROWS:
                fits[f"TP{tp}"] = fit_rows(seen), [row for row in rows if row.tp != tp]
        for label, (costs, held_out) in fits.items():
            off = np.abs(ratios(held_out, costs) - 1)
            errors.add_row(name, label, str(len(off)), *map(percent, np.median(off, axis=0)[::-1]))
            pooled += [off] * (label != "nothing")
        pickers = {f"fitted on {label}": picks_of(rows, costs) for label, (costs, _) in fits.items()}
        pickers |= {f"always TP{tp}": always(rows, tp) for tp in tps}
        for label, picks in pickers.items():
            if len(lost := losses(rows, picks)):
                pooled_losses += [lost] * label.startswith("fitted on TP")
                choices.add_row(
                    name, label, str(len(lost)), percent(lost.mean()), percent((lost <= 0.05).mean())
                )
    off, lost = np.concatenate(pooled), np.concatenate(pooled_losses)
    choices.add_row(
        "All", "fitted on one TP", str(len(lost)), percent(lost.mean()), percent((lost <= 0.05).mean())
    )
    errors.add_row("All", "one TP", str(len(off)), *map(percent, np.median(off, axis=0)[::-1]))
    console.print(errors, choices, f"{left_out} rows left out: their TP and expert columns disagree.")


@dataclass(frozen=True)
class Run:
    name: str
    deployment: Deployment
    traffic: Traffic
    measured_ms: Floats
    """Rows for TTFT, TPOT and end to end; a column for each request."""

    def predicted_ms(self, costs: Costs) -> Floats:
        # The run's times were taken inside the engine.
        replay = Replay(self.deployment, replace(costs, request_s=0, prompt_token_s=0), self.traffic)
        replay.play()
        outcomes = replay.outcomes()
        return np.array([outcomes.ttft_ms, outcomes.tpot_ms, outcomes.e2e_ms])

    def fit(self, requests: slice) -> Costs:
        """To what a probe would record of these requests: the p50 and p95 of TTFT and TPOT."""

        def summary(latencies_ms: Floats) -> Floats:
            return np.log(np.nanpercentile(latencies_ms[:2, requests], [50, 95], axis=1))

        measured = summary(self.measured_ms)
        return fit_costs(
            lambda costs: ((summary(self.predicted_ms(costs)) - measured) / DEVIATIONS).ravel(),
            communication=False,
        )


def read_run(folder: Path) -> Run:
    meta = json.loads((folder / "meta.json").read_text())
    flags = ("tensor_parallel_size", "max_num_seqs", "max_num_batched_tokens", "max_model_len")
    config = {flag.replace("_", "-"): value for flag in flags if (value := meta["engine_kwargs"][flag])}
    served = deployment(meta["model"], folder.name.partition("_")[0], config)
    if cache := meta.get("kv_cache"):
        served = replace(served, kv_cache_tokens=cache["num_kv_tokens"])
    lines = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    lines.sort(key=lambda line: line["queued_ts"])
    names = ("queued_ts", "first_token_ts", "last_token_ts", "input_toks", "output_toks")
    queued, first, last, prompts, outputs = (np.array([line[name] for line in lines]) for name in names)
    requests = Requests(
        at_s=queued - queued[0],
        prompt_tokens=prompts,
        output_tokens=outputs,
        salts=np.arange(len(lines), dtype=np.uint64),
        block_ids=np.zeros(0, np.uint64),
        block_offsets=np.zeros(len(lines) + 1, np.int64),
        block_tokens=16,
    )
    measured_ms = 1000 * np.array([first - queued, (last - first) / (outputs - 1), last - queued])
    return Run(folder.name, served, Traffic(Schedule(requests, float(requests.at_s[-1]))), measured_ms)


def check_runs(folder: Path, console: Console) -> None:
    runs = [read_run(meta.parent) for meta in sorted(folder.glob("*/meta.json"))]
    table = Table(
        "Run",
        "Fitted on",
        "Judged on",
        "TTFT",
        "TPOT",
        "End to end",
        title="Error of the mean (median error per request)",
    )
    everything = slice(None)
    whole_fits = {run.name: run.fit(everything) for run in runs}
    for run in runs:
        third = run.measured_ms.shape[1] // 3
        fits = [
            ("nothing", Costs(), "all", everything),
            *((name, costs, "all", everything) for name, costs in whole_fits.items() if name != run.name),
            ("its first third", run.fit(slice(third)), "the rest", slice(third, None)),
            ("itself", whole_fits[run.name], "all", everything),
        ]
        for fitted_on, costs, judged_on, requests in fits:
            ours, real = run.predicted_ms(costs)[:, requests], run.measured_ms[:, requests]
            of_means = np.nanmean(ours, axis=1) / np.nanmean(real, axis=1) - 1
            medians = np.nanmedian(np.abs(ours / real - 1), axis=1)
            cells = [f"{mean:+.1%} ({median:.1%})" for mean, median in zip(of_means, medians, strict=True)]
            table.add_row(run.name, fitted_on, judged_on, *cells)
    console.print(table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--staggered", action="store_true", help="start a client when the last has a token")
    arguments = parser.parse_args()
    folder = arguments.folder
    if not (folder / "vllm_gpu_latency.csv").is_file():
        parser.error(f"{folder} has no vllm_gpu_latency.csv")
    console = Console(width=130)
    check_table(folder / "vllm_gpu_latency.csv", arguments.staggered, console)
    check_runs(folder / "runs", console)


if __name__ == "__main__":
    main()
