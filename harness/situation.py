"""Everything that a strategy may look at."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core.decisions import AskLlm, LlmExchange, Stop, Wait
from ..core.engines.space import Space
from ..core.precedent import Precedent
from ..core.spec import Study
from ..core.traces.workload import Workload
from ..core.trial import Proposal, Trial


@dataclass(frozen=True)
class Situation:
    study: Study
    space: Space
    workload: Workload
    trials: Sequence[Trial] = ()
    """In order, running ones included. Interrupted ones are left out: the driver runs those again."""
    exchanges: Sequence[LlmExchange] = ()
    """The LLM calls made so far for this decision."""
    gpu_seconds_left: float | None = None
    """For trials: what confirmation will need is already taken off."""
    precedents: Sequence[Precedent] = ()


Decision = Proposal | Stop | AskLlm | Wait
Strategy = Callable[[Situation], Decision]
