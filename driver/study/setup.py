"""What stays fixed while a study runs, and the probes that follow from it."""

from dataclasses import dataclass

from ...core.confirmation import Turn
from ...core.engines.space import Space
from ...core.probe import ProbePlan
from ...core.spec import Study
from ...core.traces.workload import Workload
from ...core.trial import Trial
from ...harness.decide import decide
from ...harness.situation import Strategy
from .rate_search import LoadRange

# Sampling is not exact, so the lowest load leaves room above the fewest requests that decide.
_FLOOR_MARGIN = 1.1


@dataclass(frozen=True)
class Setup:
    study: Study
    space: Space
    workload: Workload
    strategy: Strategy = decide

    def plan(self, run: Trial | None, load: float, salt: int = 0) -> ProbePlan:
        search = self.study.search
        round_number = run.round if isinstance(run, Turn) else 0
        return ProbePlan(
            load=load,
            axis=search.axis,
            traffic="reserved" if round_number else "search",
            seed=search.seed + round_number,
            salt=salt,
            min_requests=self.study.min_requests,
            max_duration_s=search.max_probe_s,
            after_stop=search.after_stop,
        )

    def load_range(self, run: Trial) -> LoadRange:
        search = self.study.search
        unit_rate = self.workload.rate_at_load_one
        high = min(search.high or self.workload.max_load, self.workload.max_load)
        decidable = _FLOOR_MARGIN * self.workload.min_load(self.study.min_requests, search.max_probe_s)
        low = min(search.low or decidable, high)
        to_beat = run.rate_to_beat and run.rate_to_beat / unit_rate
        racing = bool(to_beat and to_beat <= high)
        if to_beat and racing:
            low = max(low, to_beat)
        known = run.expected_rate or run.rate_to_beat
        return LoadRange(
            start=known / unit_rate if known else 1.0,
            low=low,
            high=high,
            tolerance=search.tolerance,
            first_step=self._first_step(run) if known else 2.0,
            racing=racing,
        )

    def _first_step(self, run: Trial) -> float:
        # Whole multiples of the tolerance, so that bisection ends without a wasted probe.
        step = 1 + self.study.search.tolerance
        while step < (1.04 if isinstance(run, Turn) else 1.08):
            step *= step
        return step
