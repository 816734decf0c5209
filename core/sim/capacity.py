"""The highest rate at which the model holds a study's SLO, found with few replays."""

from dataclasses import replace
from itertools import repeat
from math import ceil, floor, inf, log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..outcomes import Outcomes, Status
from ..probe import ProbePlan
from ..spec import Study
from ..traces.workload import Workload
from ..verdict import any_miss, backlog_growing, misses, misses_allowed
from .costs import Costs
from .deployment import Deployment
from .replay import Replay
from .traffic import Traffic

_RUNG = 1.06
"""Loads are tried on one ladder, so that configs share schedules and replays."""
_LOWEST_SHARE = 0.01
"""Of a first guess. A config that fails there has no capacity."""
_LOOKS = (0.15, 0.4)
_HOPELESS = 3
"""A replay ends at a look that finds this many times the misses allowed."""


class _Replayed(NamedTuple):
    """A margin, and the limits under which the replay would have gone just the same."""

    margin: float
    running: tuple[float, float]
    kv_tokens: tuple[float, float]


class CapacitySearch:
    def __init__(self, study: Study, workload: Workload, costs: Costs, most_requests: int) -> None:
        """A replay is cut after `most_requests`."""
        self._study, self._workload, self._costs, self._most_requests = study, workload, costs, most_requests
        self._speedup = study.engine.simulated.speedup if study.engine.kind == "simulated" else 1
        self._traffic: dict[int, Traffic] = {}
        self._replayed: dict[tuple[Deployment, int], list[_Replayed]] = {}
        self._found: dict[Deployment, float] = {}
        lowest_load = workload.min_load(study.min_requests, study.search.max_probe_s)
        self._top = floor(log(workload.max_load, _RUNG))
        self._bottom = min(ceil(log(lowest_load, _RUNG)), self._top)

    def capacity(self, deployment: Deployment) -> float:
        """Requests per second over all its GPUs."""
        if deployment not in self._found:
            self._found[deployment] = 0 if deployment.refusal() else self._search(deployment)
        return self._found[deployment]

    def may_reach(self, deployment: Deployment, rate: float) -> bool:
        """One replay, at the rung below the rate. False means that its capacity is lower."""
        if deployment in self._found or deployment.refusal() or rate <= 0:
            return self.capacity(deployment) >= rate
        return self._margin(deployment, self._rung_below(rate)) >= 0

    def _rung_below(self, rate: float) -> int:
        return min(max(floor(log(rate / self._workload.rate_at_load_one, _RUNG)), self._bottom), self._top)

    def _search(self, deployment: Deployment) -> float:
        guess = self._guess(deployment)
        rung, bottom = self._rung_below(guess), self._rung_below(guess * _LOWEST_SHARE)
        passed: int | None = None
        failed: int | None = None
        stride = 1
        while passed is None or failed is None or failed - passed > 1:
            if self._margin(deployment, rung) >= 0:
                passed = rung
            else:
                failed = rung
            if passed == self._top:
                return self._rate(self._top)
            if failed == bottom:
                return 0
            if passed is not None and failed is not None:
                rung = (passed + failed) // 2
            else:
                rung = min(rung + stride, self._top) if failed is None else max(rung - stride, bottom)
                stride *= 2
        above, below = self._margin(deployment, passed), self._margin(deployment, failed)
        return self._rate(passed + above / (above - below))

    def _rate(self, rung: float) -> float:
        return float(self._workload.rate_at_load_one * _RUNG**rung)

    def _guess(self, deployment: Deployment) -> float:
        """From the best config of the same split, or else from the time that a mean request takes."""
        split = (deployment.tensor_parallel, deployment.pipeline_parallel)
        alike = [
            rate / other.gpus
            for other, rate in self._found.items()
            if rate and (other.tensor_parallel, other.pipeline_parallel) == split
        ]
        if alike:
            return max(alike) * deployment.gpus
        profile, step_s = self._workload.profile, self._costs.step_timer(deployment)
        prompt, output = round(profile.mean_prompt_tokens), profile.mean_output_tokens
        batch = max(min(64, int(deployment.kv_cache_tokens / (prompt + output))), 1)
        busy_s = step_s(0, 0, prompt, prompt**2 // 2) + output * step_s(batch, batch * prompt, 0, 0) / batch
        return 0.8 * deployment.data_parallel * self._speedup / busy_s

    def _margin(self, deployment: Deployment, rung: int) -> float:
        """From -1 to 1; the load passes at 0 and above. A limit that was never met makes no difference."""
        running, kv_tokens = deployment.max_running, deployment.kv_cache_tokens
        earlier = self._replayed.setdefault((replace(deployment, max_running=0, kv_cache_tokens=0), rung), [])
        for known in earlier:
            if known.running[0] <= running <= known.running[1] and (
                known.kv_tokens[0] <= kv_tokens <= known.kv_tokens[1]
            ):
                return known.margin
        traffic = self._traffic_at(rung)
        replay = Replay(
            deployment, self._costs, traffic, pace=repeat(1 / self._speedup), speedup=self._speedup
        )
        margin = self._play(replay, traffic)
        peak_running, peak_tokens = replay.peaks()
        needed_tokens = (
            peak_tokens + self._workload.longest_request_tokens + peak_running + deployment.block_tokens
        )
        # Spare memory is a larger prefix cache.
        spare = needed_tokens < kv_tokens and not (deployment.prefix_cache and any(traffic.prefixes))
        earlier.append(
            _Replayed(
                margin,
                (peak_running, inf if peak_running < running else running),
                (needed_tokens, inf) if spare else (kv_tokens, kv_tokens),
            )
        )
        return margin

    def _traffic_at(self, rung: int) -> Traffic:
        if rung not in self._traffic:
            search = self._study.search
            plan = ProbePlan(
                load=_RUNG**rung,
                axis=search.axis,
                seed=search.seed,
                min_requests=self._study.min_requests,
                max_duration_s=search.max_probe_s,
            )
            self._traffic[rung] = Traffic(self._workload.schedule(plan), self._most_requests)
        return self._traffic[rung]

    def _play(self, replay: Replay, traffic: Traffic) -> float:
        slo, at_s = self._study.slo, traffic.schedule.requests.at_s
        allowed = misses_allowed(len(at_s), slo)
        for look in _LOOKS:
            now_s = float(at_s[int(look * len(at_s))])
            replay.play(now_s)
            if any_miss(misses(replay.outcomes(now_s), slo, now_s)).sum() > _HOPELESS * (allowed + 1):
                return -1
        replay.play()
        outcomes = replay.outcomes()
        # Waits grow as 1 / (capacity - load), so the reciprocal is the straighter line to interpolate on.
        margin = max(1 / float(np.sort(self._lateness(outcomes))[-1 - min(allowed, len(at_s) - 1)]) - 1, -1)
        return -max(min(margin, 1), 1e-9) if margin >= 0 and backlog_growing(outcomes) else min(margin, 1)

    def _lateness(self, outcomes: Outcomes) -> NDArray[np.float64]:
        """Each request's worst latency as a share of its limit."""
        slo = self._study.slo
        shares = [
            outcomes.ttft_ms / slo.ttft_limits_ms(outcomes.prompt_tokens),
            outcomes.tpot_ms / (slo.tpot_ms or inf),
            outcomes.e2e_ms / (slo.e2e_ms or inf),
        ]
        return np.where(outcomes.status == Status.COMPLETE, np.fmax.reduce(shares) + 1e-12, inf)
