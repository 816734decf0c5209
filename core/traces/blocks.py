"""Ids for the blocks of a prompt."""

import numpy as np

from .ragged import Ids, Ints, Mask, ranges


def mix(values: Ids | Ints) -> Ids:
    """SplitMix64: a one-to-one scramble that is the same in every process."""
    mixed: Ids = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def path_ids(ids: Ids, offsets: Ints) -> Ids:
    """Ids that stand for a block and all before it, since a cache can reuse only a whole prefix."""
    lengths = np.diff(offsets)
    sums = np.zeros(len(ids) + 1, np.uint64)
    np.cumsum(mix(mix(ids) ^ ranges(0, lengths).astype(np.uint64)), out=sums[1:])
    return sums[1:] - np.repeat(sums[offsets[:-1]], lengths)


def among(ids: Ids, others: Ids) -> Mask:
    """As `np.isin`, at a fraction of its cost for scrambled ids."""
    others = np.sort(others)
    return np.asarray(np.searchsorted(others, ids, side="right") > np.searchsorted(others, ids))
