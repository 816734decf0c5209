"""Which value of one knob to try next."""

import math
from dataclasses import dataclass

from ..core.engines.space import Knob
from ..core.engines.spec import Role
from ..core.record import Config, ConfigValue
from ..core.trial import Trial
from .diagnosis import FULL
from .families import TOPOLOGY_ROLES, TRUST_REGION, Direction
from .history import Base, History
from .ladder import position, rungs

STALE = 1.25
"""A comparison is made again once the search has gained this much since."""
_FLAT_STEPS = 2
_STRIDES: dict[Role | None, float] = {"token_budget": TRUST_REGION, "concurrency": 2, "threads": 2}

_Rung = tuple[ConfigValue, Config]


@dataclass(frozen=True)
class Step:
    parent: Base
    config: Config


def next_steps(
    history: History, base: Base, knob: Knob, direction: Direction, *, persist: bool
) -> list[Step]:
    """Stride outwards, then bisect back from a loss. With `persist`, a step that changed nothing is no loss."""
    ladder = [
        rung
        for rung in rungs(history, base.config, knob, direction)
        if not _inert(history, base, knob, rung[0])
    ]
    if position(knob, history.space.value(base.config, knob.flag)) is None:
        fresh = [config for value, config in ladder if not _settled(history, base, knob, value)]
        return [Step(base, config) for config in fresh]

    parent, flat_steps = base, 0
    untried: list[_Rung] = []
    for value, config in ladder:
        trial = history.tested(config)
        if trial is None and not _settled(history, base, knob, value):
            untried.append((value, config))
        elif trial and _leads_on(history, base, trial, persist and flat_steps < _FLAT_STEPS - 1):
            parent, untried, flat_steps = history.base(trial), [], flat_steps + 1
        elif not untried or (trial and trial.state == "running"):
            return []
        else:
            middle = 0 if knob.role in TOPOLOGY_ROLES else (len(untried) - 1) // 2
            return [Step(parent, untried[middle][1])]
    return [Step(parent, _stride(history, parent, knob, untried))] if untried else []


def _leads_on(history: History, base: Base, trial: Trial, persist: bool) -> bool:
    if trial.state == "running":
        return False
    if history.incumbent is None:
        return True
    later = base.trial is not None and trial.id > base.trial.id
    return (
        persist
        and later
        and history.is_near(trial)
        and history.base(trial).finding.cause == base.finding.cause
    )


def _stride(history: History, parent: Base, knob: Knob, untried: list[_Rung]) -> Config:
    if knob.role is None:
        return untried[len(untried) // 5][1]
    stride = _STRIDES.get(knob.role, 1)
    if knob.role == "concurrency" and parent.finding.cause == "slots_full" and len(untried) > 3:
        stride *= 2
    start = position(knob, history.space.value(parent.config, knob.flag))
    within = [
        config
        for value, config in untried
        if start and (end := position(knob, value)) and max(end / start, start / end) <= stride
    ]
    return within[-1] if within else untried[0][1]


def _inert(history: History, base: Base, knob: Knob, value: ConfigValue) -> bool:
    """Whether measurements show that the value would change nothing."""
    metrics = base.finding.metrics
    now, then = position(knob, history.space.value(base.config, knob.flag)), position(knob, value)
    if now is None or then is None or base.finding.probe is None or base.finding.probe.feasible:
        return False
    if knob.role == "concurrency" and metrics.running_max and base.finding.cause != "slots_full":
        return metrics.running_max < FULL * now and then >= metrics.running_max
    if knob.role == "memory" and metrics.kv_use_max is not None:
        # Spare room still holds prefixes, which the gauge does not count.
        return metrics.kv_use_max < FULL and not (then > now and "reuse" in history.traits)
    if knob.role == "chunked_prefill" and not isinstance(value, bool):
        budget = history.space.role_value(base.config, "token_budget")
        largest = min(history.profile.prompt_tokens.p99, budget if isinstance(budget, int) else math.inf)
        return min(now, then) >= largest
    return False


def _settled(history: History, base: Base, knob: Knob, value: ConfigValue) -> bool:
    """Whether the value lost to the base's own under much the same conditions."""
    score = base.trial and base.trial.request_rate_per_gpu
    if not score:
        return False
    current = history.space.value(base.config, knob.flag)
    for duel in history.duels.get((knob.flag, value, current), ()):
        fresh = score < STALE * (duel.winner.request_rate_per_gpu or 0)
        alike = knob.role in TOPOLOGY_ROLES or history.topology(duel.winner.config) == history.topology(
            base.config
        )
        # Nothing is known of how a knob with no role works with the others: another may have masked it.
        if fresh and alike and (knob.role or duel.loser.id < duel.winner.id):
            return True
    return False
