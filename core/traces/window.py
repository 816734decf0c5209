"""One stretch of a trace, cut out with all that replaying it needs."""

from dataclasses import dataclass, replace

import numpy as np

from .profile import INSTANT_S, Profile, profile_of
from .ragged import Ints, offsets_of, row_counts
from .sessions import find_sessions
from .trace import Trace

PRIMER_HORIZON_S = 300
"""An older prefix would most likely have left a real cache."""


@dataclass(frozen=True)
class Stretch:
    """The rows from `first` up to `end`, and the time that they cover."""

    first: int
    end: int
    start_s: float
    duration_s: float


@dataclass(frozen=True, eq=False)
class Window:
    trace: Trace
    """Times start at the window's start. Only blocks that recur are listed."""
    duration_s: float
    primed_blocks: Ints
    """How many of each request's leading blocks were seen shortly before the window."""

    @property
    def request_rate(self) -> float:
        return len(self.trace) / self.duration_s


def cut_window(trace: Trace, stretch: Stretch) -> tuple[Window, Profile]:
    inside = trace.take(np.arange(stretch.first, stretch.end))
    recent = np.searchsorted(trace.at_s, stretch.start_s - PRIMER_HORIZON_S)
    before = trace.block_ids[trace.block_offsets[recent] : trace.block_offsets[stretch.first]]
    ids, nodes, users = np.unique(inside.block_ids, return_inverse=True, return_counts=True)
    primed = np.isin(ids, before)[nodes]
    recurring = primed | (users > 1)[nodes]
    kept = replace(
        inside,
        at_s=inside.at_s - stretch.start_s,
        sessions=find_sessions(inside),
        block_ids=_renumbered(nodes[recurring]).astype(np.uint64),
        block_offsets=offsets_of(row_counts(recurring, inside.block_offsets)),
    )
    window = Window(kept, stretch.duration_s or INSTANT_S, row_counts(primed, inside.block_offsets))
    return window, profile_of(kept, stretch.duration_s, window.primed_blocks)


def _renumbered(ids: Ints) -> Ints:
    """In order of first use: such numbers compress well, and keep nothing of a hash of the text."""
    _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[inverse]
