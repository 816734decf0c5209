"""Winner and baseline measured again on reserved traffic, and what that shows."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from .record import Record
from .trial import Trial

# Student's t at 95%, one-sided, from 1 degree of freedom up.
_T_95 = (6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812, 1.796)

Outcome = Literal[
    "better",  # the winner beats the baseline
    "tie",
    "worse",
    "alone",  # there is no other config to compare it with
    "failed",  # in some round the winner held no load, or its engine failed
]


class Turn(Trial):
    """One config's launch in one round. `parent` is the trial that it measures again."""

    round: int


class Interval(Record):
    """A geometric mean and its 90% confidence interval."""

    value: float
    low: float
    high: float


class Confirmed(Record):
    trial: int
    rounds: list[float | None]
    """Requests per second per GPU. None where no load held."""
    request_rate_per_gpu: Interval | None = None
    safe_rate_per_gpu: float | None = None
    """What one more round would exceed 95% of the time."""


class Confirmation(Record):
    outcome: Outcome
    winner: Confirmed
    """The best of the search, whatever the outcome."""
    baseline: Confirmed | None = None
    gain: Interval | None = None
    """Winner over baseline, less one."""
    held_out: bool

    @property
    def recommended(self) -> Confirmed:
        """The baseline is the simpler config, so it wins a tie."""
        baseline = self.baseline
        if self.outcome != "better" and baseline and baseline.request_rate_per_gpu:
            return baseline
        return self.winner


def _spread(values: Sequence[float], least_deviation: float) -> tuple[float, float]:
    """The mean of the logarithms, and their deviation times t."""
    logs = [math.log(value) for value in values]
    t = _T_95[min(len(logs) - 2, len(_T_95) - 1)]
    return statistics.fmean(logs), t * max(statistics.stdev(logs), least_deviation)


def _interval(mean: float, margin: float, less: float = 0) -> Interval:
    return Interval(
        value=math.exp(mean) - less, low=math.exp(mean - margin) - less, high=math.exp(mean + margin) - less
    )


def _confirmed(
    trial: int, rounds: list[float | None], searched: float | None, resolution: float
) -> Confirmed:
    rates = [rate for rate in rounds if rate]
    if len(rates) < len(rounds):
        return Confirmed(trial=trial, rounds=rounds)
    mean, spread = _spread(rates, resolution)
    # The search's score was picked for being high, so it is no part of the mean. But it too shows the scatter.
    seen = [*rates, searched] if searched else rates
    centre, scatter = _spread(seen, resolution)
    predicted = math.exp(min(centre, mean) - scatter * math.sqrt(1 + 1 / len(seen)))
    return Confirmed(
        trial=trial,
        rounds=rounds,
        request_rate_per_gpu=_interval(mean, spread / math.sqrt(len(rates))),
        safe_rate_per_gpu=min(predicted, *seen),
    )


def conclude(
    rates: dict[int, list[float | None]],
    winner: int,
    tolerance: float,
    held_out: bool,
    searched: dict[int, float | None] | None = None,
) -> Confirmation:
    """`rates` has each config's score in two or more rounds, by trial id, and `searched` its score before."""
    # Rounds can agree exactly just because the search ends on a grid. Its step bounds their deviation.
    resolution = math.log1p(tolerance) / math.sqrt(12)
    results = {
        trial: _confirmed(trial, rounds, (searched or {}).get(trial), resolution)
        for trial, rounds in rates.items()
    }
    best = results.pop(winner)
    baseline = next(iter(results.values()), None)
    gain = None
    outcome: Outcome
    if not best.request_rate_per_gpu:
        outcome = "failed"
    elif baseline is None:
        outcome = "alone"
    elif not baseline.request_rate_per_gpu:
        outcome = "better"
    else:
        # Both saw the same traffic in a round, so ratios cancel most of its noise.
        ratios = [
            ours / theirs
            for ours, theirs in zip(best.rounds, baseline.rounds, strict=True)
            if ours and theirs
        ]
        mean, spread = _spread(ratios, resolution * math.sqrt(2))
        gain = _interval(mean, spread / math.sqrt(len(ratios)), less=1)
        outcome = "better" if gain.low > 0 else "worse" if gain.high < 0 else "tie"
    return Confirmation(outcome=outcome, winner=best, baseline=baseline, gain=gain, held_out=held_out)
