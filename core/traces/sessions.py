"""Which requests must be kept or dropped together, if a sample is to have the trace's cache reuse."""

import numpy as np

from .ragged import Ints, Mask
from .trace import Trace


def find_sessions(trace: Trace) -> Ints:
    """Numbers from 0. Sessions that the trace names stay whole, and join those that open alike."""
    _, openers, named = np.unique(trace.sessions, return_index=True, return_inverse=True)
    return np.unique(_branches(trace)[openers], return_inverse=True)[1][named]


def _branches(trace: Trace) -> Ints:
    """Each request's first block after the last hub on its path, or a number of its own if it has none."""
    own = -1 - np.arange(len(trace))
    if not len(trace.block_ids):
        return own
    _, firsts, nodes = np.unique(trace.block_ids, return_index=True, return_inverse=True)
    starts, ends = trace.block_offsets[:-1], trace.block_offsets[1:]
    after_hubs = np.append(0, np.flatnonzero(_hubs(trace, firsts, nodes)[nodes]) + 1)
    branch_at = np.maximum(starts, after_hubs[np.searchsorted(after_hubs, ends, side="right") - 1])
    return np.where(branch_at < ends, nodes.take(branch_at, mode="clip"), own)


def _hubs(trace: Trace, firsts: Ints, nodes: Ints) -> Mask:
    """The blocks where many prompts part ways, such as the end of a system prompt.

    A sample still has several users of such a prefix, so it need not bind them. A long conversation has
    many users of its first block too, but nearly all of them go on the same way.
    """
    opens = np.zeros(len(nodes), bool)
    opens[trace.block_offsets[:-1][trace.block_counts > 0]] = True
    users, inner = np.bincount(nodes), ~opens[firsts]
    main_way = np.zeros(len(users), np.int64)
    np.maximum.at(main_way, nodes[firsts[inner] - 1], users[inner])
    return users - main_way > max(2, min(len(trace) / 4, 8), len(trace) / 50)
