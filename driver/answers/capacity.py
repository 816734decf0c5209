"""GPUs for a target rate, and the cost of a token, extrapolated from the one replica that was measured."""

import math
import statistics
from typing import Literal

from ...core.confirmation import conclude
from ...core.record import Record
from ...core.trial import Trial
from ..study.evidence import Evidence
from .rescore import Rescored


class Capacity(Record):
    trial: int
    simulated: bool
    basis: Literal["safe_rate", "search_score"]
    """A search's score is unconfirmed, and holds on fresh traffic only about half the time."""
    rate_per_gpu: float
    gpus_per_replica: int
    mean_prompt_tokens: float
    mean_output_tokens: float
    target_rate: float | None = None
    replicas: int | None = None
    gpus: int | None = None
    gpu_price: float | None = None
    """Per GPU-hour, in any currency. Costs are in the same."""
    cost_per_hour: float | None = None
    cost_per_million_tokens: float | None = None
    """Prompt and output together. At the target rate if there is one, and else with every GPU at `rate_per_gpu`."""
    cost_per_million_output_tokens: float | None = None
    """The same whole cost, over the output tokens alone."""


def capacity(
    evidence: Evidence, target_rate: float | None, gpu_price: float | None, rescored: Rescored | None = None
) -> Capacity | None:
    """None where no config is known to hold any load."""
    if (chosen := _planning_rate(evidence, rescored)) is None:
        return None
    trial, rate, is_safe = chosen
    prompt, output = _mean_tokens(evidence, [*evidence.turns(trial)] if is_safe else [trial])
    replicas = max(math.ceil(target_rate / (rate * trial.gpus) - 1e-9), 1) if target_rate else None
    gpus = replicas and replicas * trial.gpus
    served_per_gpu = target_rate / gpus if target_rate and gpus else rate
    per_million_requests = gpu_price and 1e6 * gpu_price / (3600 * served_per_gpu)
    return Capacity(
        trial=trial.id,
        simulated=evidence.result.simulated,
        basis="safe_rate" if is_safe else "search_score",
        rate_per_gpu=rate,
        gpus_per_replica=trial.gpus,
        mean_prompt_tokens=prompt,
        mean_output_tokens=output,
        target_rate=target_rate,
        replicas=replicas,
        gpus=gpus,
        gpu_price=gpu_price,
        cost_per_hour=gpus and gpu_price and gpus * gpu_price,
        cost_per_million_tokens=per_million_requests and per_million_requests / (prompt + output),
        cost_per_million_output_tokens=per_million_requests and per_million_requests / output,
    )


def _planning_rate(evidence: Evidence, rescored: Rescored | None) -> tuple[Trial, float, bool] | None:
    result = evidence.result
    if rescored is None:
        trial, again = result.best, result.measured_again
        score, safe = trial and trial.request_rate_per_gpu, again and again.safe_rate_per_gpu
    else:
        trial = next((each for each in result.trials if each.id == rescored.best), None)
        score = next((each.at_least for each in rescored.trials if each.trial == rescored.best), None)
        rounds = [each.at_least for each in rescored.rounds if each.trial == rescored.best]
        safe = None
        if len(rounds) > 1:
            resolved = any(
                each.trial == rescored.best and each.known == "resolved" for each in rescored.trials
            )
            searched = {0: score} if resolved else None
            safe = conclude(
                {0: rounds}, 0, result.study.search.tolerance, False, searched
            ).winner.safe_rate_per_gpu
    return (trial, safe or score, bool(safe)) if trial and score else None


def _mean_tokens(evidence: Evidence, runs: list[Trial]) -> tuple[float, float]:
    """Of the traffic that the rate was measured on: reserved traffic can be longer than the window's."""
    played = [outcomes for run in runs for _, outcomes in evidence.probes(run) if outcomes]
    if not played:
        return evidence.result.profile.mean_prompt_tokens, evidence.result.profile.mean_output_tokens
    counts = list(map(len, played))
    return (
        statistics.fmean([each.prompt_tokens.mean() for each in played], counts),
        statistics.fmean([each.asked_tokens.mean() for each in played], counts),
    )
