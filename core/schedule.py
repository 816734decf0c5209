"""The requests of one probe, as both the load generator and the simulator take them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Requests:
    """Columns with one entry per request, sorted by arrival."""

    at_s: NDArray[np.float64]
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    salts: NDArray[np.uint64]
    """One per request, never repeated. It seeds the tokens that the request's blocks do not cover."""
    block_ids: NDArray[np.uint64]
    """Every request's leading blocks, end to end. An id stands for a block and the whole path before it,
    and is already salted: equal ids mean equal prompts up to there, and no other probe has them.
    A request's last block may reach past its prompt, and it may have no blocks."""
    block_offsets: NDArray[np.int64]
    """Where each request's blocks start in `block_ids`, and then where the last one's end."""
    block_tokens: int

    def __len__(self) -> int:
        return len(self.at_s)

    def blocks_of(self, index: int) -> NDArray[np.uint64]:
        return self.block_ids[self.block_offsets[index] : self.block_offsets[index + 1]]


@dataclass(frozen=True)
class Schedule:
    requests: Requests
    duration_s: float
    primers: Requests | None = None
    """Prefixes that came before the window and recur in it. They are sent first, and not scored."""

    @property
    def request_rate(self) -> float:
        return len(self.requests) / self.duration_s
