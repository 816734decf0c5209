"""The engine model, fitted to a study's own probes. It advises; no reported score comes from it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from statistics import median
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..core.engines.space import Space
from ..core.outcomes import Status
from ..core.probe import Probe
from ..core.record import Config
from ..core.sim.capacity import CapacitySearch
from ..core.sim.costs import Costs
from ..core.sim.deployment import Deployment
from ..core.sim.facts import deployment_of
from ..core.sim.fit import fit_costs
from ..core.sim.gpus import find_gpu
from ..core.sim.replay import Replay
from ..core.sim.traffic import Traffic
from ..core.traces.workload import Workload
from ..core.trial import Trial

_DEVIATIONS = np.array([0.12, 0.25, 0.05, 0.08, 0.15])
"""Of a good model from a probe, in logarithms: TTFT p50 and p95, TPOT likewise, and mean prefill."""
_FLOORS_MS = np.array([5, 5, 0.1, 0.1, 5])
"""Added to both sides, so that a few milliseconds of jitter are not a large ratio."""
_FEWEST_REQUESTS = 8
_MOST_PROBES = 6
_SKETCH_REQUESTS = 200


def can_model(space: Space) -> bool:
    """Whether the model covers this engine, model and GPU."""
    facts = space.facts
    known_gpu = facts.device.is_gpu and find_gpu(facts.device.name) is not None
    return (
        known_gpu and facts.shape is not None and space.study.engine.kind in ("vllm", "sglang", "simulated")
    )


class CalibratedModel:
    """Rates are requests per second over all of a config's GPUs."""

    def __init__(
        self,
        space: Space,
        search: CapacitySearch,
        trials: Sequence[Trial],
        costs: Costs,
        error: float | None,
    ) -> None:
        self.costs = costs
        self.error = error
        """Mean relative error of the fitted probes' TTFT and TPOT percentiles. None with no probes."""
        self._space, self._search = space, search
        self._measured = [trial for trial in trials if trial.passed_rate or trial.failed_rate]
        self._by_signature = {trial.signature: trial for trial in self._measured}
        self._corrections: dict[tuple[int, int], float] = {}
        surpluses = [_kv_surplus_bytes(space, trial) for trial in trials]
        self._kv_surplus_bytes = median([surplus for surplus in surpluses if surplus is not None] or [0.0])

    def capacity(self, config: Config) -> float:
        """The highest rate that should hold the SLO; 0 where none does. It never contradicts a trial."""
        deployment = self._deployment(config)
        rate = self._search.capacity(deployment) * self._correction(deployment)
        trial = self._by_signature.get(self._space.signature(config))
        return _within_bracket(rate, trial) if trial else rate

    def rank(self, configs: Iterable[Config]) -> list[tuple[Config, float]]:
        """Each with its rate per GPU, the best first. Ties keep their order."""
        scored = [(config, self.capacity(config) / self._space.gpus(config)) for config in configs]
        return sorted(scored, key=lambda entry: -entry[1])

    def best(self, configs: Iterable[Config], above: float = 0) -> tuple[Config, float] | None:
        """The first of `rank`, if its rate per GPU is above `above`. A loser costs only one replay."""
        best = None
        for config in configs:
            deployment, gpus = self._deployment(config), self._space.gpus(config)
            is_measured = self._space.signature(config) in self._by_signature
            if is_measured or self._search.may_reach(deployment, above * gpus / self._correction(deployment)):
                rate = self.capacity(config) / gpus
                if rate > above:
                    best, above = (config, rate), rate
        return best

    def _deployment(self, config: Config) -> Deployment:
        planned = deployment_of(self._space, config)
        tokens = planned.kv_cache_tokens + int(self._kv_surplus_bytes / _kv_bytes_per_gpu(planned))
        return replace(planned, kv_cache_tokens=tokens)

    def _correction(self, deployment: Deployment) -> float:
        """What the fit still gets wrong about the best trial of the same split, or else of any."""
        split = (deployment.tensor_parallel, deployment.pipeline_parallel)
        if split not in self._corrections:
            launched = [(trial, self._deployment(trial.config)) for trial in self._measured]
            alike = [
                pair for pair in launched if (pair[1].tensor_parallel, pair[1].pipeline_parallel) == split
            ]
            anchors = alike or [pair for pair in launched if pair[0].passed_rate]
            self._corrections[split] = 1.0
            if anchors:
                trial, anchor = max(anchors, key=lambda pair: (pair[0].passed_rate or 0) / pair[0].gpus)
                if predicted := self._search.capacity(anchor):
                    self._corrections[split] = _within_bracket(predicted, trial) / predicted
        return self._corrections[split]


def calibrate(
    space: Space, workload: Workload, trials: Sequence[Trial], *, most_requests: int = 3000
) -> CalibratedModel:
    """With no probes it is the prior. Ask `can_model` first. `most_requests` caps each replay."""
    study = space.study
    speedup = study.engine.simulated.speedup if study.engine.kind == "simulated" else 1
    cases = [
        _Case.of(_launched(space, trial), workload, probe, most_requests, speedup)
        for trial, probe in _telling_probes(trials, most_requests)
    ]
    costs, error = Costs(), None
    if cases:

        @cache
        def log_errors(costs: Costs, *, sketch: bool) -> NDArray[np.float64]:
            return np.array([case.log_errors(costs, sketch) for case in cases])

        costs = fit_costs(
            lambda costs: (log_errors(costs, sketch=False) / _DEVIATIONS).ravel(),
            sketch=lambda costs: (log_errors(costs, sketch=True) / _DEVIATIONS).ravel(),
            communication=any(case.deployment.gpus > 1 for case in cases),
        )
        error = float(np.expm1(np.nanmean(np.abs(log_errors(costs, sketch=False)[:, :4]))))
    return CalibratedModel(space, CapacitySearch(study, workload, costs, most_requests), trials, costs, error)


@dataclass(frozen=True)
class _Case:
    """A probe, and what it takes to play it again."""

    deployment: Deployment
    traffic: Traffic
    sketch: Traffic
    measured_ms: NDArray[np.float64]
    cancelled: bool
    speedup: float

    @classmethod
    def of(cls, deployment: Deployment, workload: Workload, probe: Probe, most: int, speedup: float) -> Self:
        schedule, ttft, tpot = workload.schedule(probe.plan), probe.ttft_ms, probe.tpot_ms
        figures = [ttft and ttft.p50, ttft and ttft.p95, tpot and tpot.p50, tpot and tpot.p95]
        # A sketch must fill the batch as the probe did, or its slopes are those of an idle engine.
        in_flight = probe.request_rate * probe.e2e_ms.p50 / 1000 if probe.e2e_ms else 0
        sent = min(probe.requests, most)
        return cls(
            deployment,
            Traffic(schedule, sent),
            Traffic(schedule, min(sent, max(_SKETCH_REQUESTS, int(3 * in_flight)))),
            np.array([*figures, probe.metrics and probe.metrics.prefill_ms], np.float64),
            probe.cut_short and probe.plan.after_stop != "drain",
            speedup,
        )

    def log_errors(self, costs: Costs, sketch: bool) -> NDArray[np.float64]:
        traffic = self.sketch if sketch else self.traffic
        replay = Replay(self.deployment, costs, traffic, pace=repeat(1 / self.speedup), speedup=self.speedup)
        end_s = float(traffic.schedule.requests.at_s[-1]) if self.cancelled else np.inf
        replay.play(end_s)
        outcomes = replay.outcomes(end_s, Status.CANCELLED)
        prefill_ms = replay.metrics(end_s).prefill_ms
        predicted = [*_middle_and_tail(outcomes.ttft_ms), *_middle_and_tail(outcomes.tpot_ms), prefill_ms]
        ratios: NDArray[np.float64] = (np.array(predicted, float) + _FLOORS_MS) / (
            self.measured_ms + _FLOORS_MS
        )
        return np.log(ratios)


def _middle_and_tail(values: NDArray[np.float64]) -> list[float]:
    known = values[~np.isnan(values)]
    return list(np.percentile(known, [50, 95])) if len(known) else [np.nan, np.nan]


def _telling_probes(trials: Sequence[Trial], most_requests: int) -> list[tuple[Trial, Probe]]:
    """Those nearest to each trial's capacity: one for each GPU count first, then the best trials'."""
    queues = []
    for trial in sorted(trials, key=lambda trial: (-(trial.passed_rate or 0) / trial.gpus, -trial.id)):
        usable = [
            probe
            for probe in trial.probes
            if probe.verdict != "void"
            and probe.ttft_ms
            and probe.requests >= _FEWEST_REQUESTS
            # The start of a probe that held stands for the rest; that of one with a backlog does not.
            and (probe.feasible or probe.requests <= most_requests)
            and set(probe.miss_reasons) <= {"ttft", "tpot", "e2e"}
        ]
        passed = sorted((probe for probe in usable if probe.feasible), key=lambda probe: -probe.request_rate)
        others = sorted(
            (probe for probe in usable if not probe.feasible), key=lambda probe: probe.request_rate
        )
        # The lightest load shows the costs that a full batch hides.
        if picks := [*passed[:1], *others[:1], *passed[1:][-1:]]:
            queues.append((trial, picks))
    firsts = {trial.gpus: trial.id for trial, _ in reversed(queues)}
    ranked = [
        (turn + (firsts[trial.gpus] != trial.id) / 2, place, trial, probe)
        for place, (trial, picks) in enumerate(queues)
        for turn, probe in enumerate(picks)
    ]
    chosen, requests = [], 0
    for *_, trial, probe in sorted(ranked, key=lambda row: row[:2])[:_MOST_PROBES]:
        if requests < 2 * most_requests:
            chosen.append((trial, probe))
            requests += min(probe.requests, most_requests)
    return chosen


def _launched(space: Space, trial: Trial) -> Deployment:
    """With the values and the cache that the engine reported."""
    if trial.engine is None:
        return deployment_of(space, trial.config)
    planned = deployment_of(space, trial.config | trial.engine.effective)
    return replace(planned, kv_cache_tokens=trial.engine.kv_cache_tokens or planned.kv_cache_tokens)


def _kv_surplus_bytes(space: Space, trial: Trial) -> float | None:
    """How much more cache each GPU had than was estimated."""
    if not (trial.engine and trial.engine.kv_cache_tokens):
        return None
    planned = deployment_of(space, trial.config)
    return (trial.engine.kv_cache_tokens - planned.kv_cache_tokens) * _kv_bytes_per_gpu(planned)


def _kv_bytes_per_gpu(deployment: Deployment) -> float:
    shards = min(deployment.tensor_parallel, deployment.shape.kv_heads) * deployment.pipeline_parallel
    return max(deployment.kv_bytes_per_token, 1) / shards


def _within_bracket(rate: float, trial: Trial) -> float:
    if trial.failed_rate and rate >= trial.failed_rate:
        rate = trial.failed_rate * 0.99
    return max(rate, trial.passed_rate or 0)
