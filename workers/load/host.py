"""What a schedule needs of the host that sends it."""

import math
import os
import resource
from contextlib import suppress

import numpy as np

from ...core.schedule import Requests

MAX_PROCESSES = 16
# Generous CPU costs, and the share of a core beyond which reads begin to wait.
_OUTPUT_TOKEN_S = 20e-6
_PROMPT_TOKEN_S = 50e-9
_REQUEST_S = 500e-6
_BUSY_SHARE = 0.5
_WINDOW_S = 10
_MACOS_OPEN_MAX = 10_240


def processes_needed(requests: Requests, duration_s: float) -> int:
    """Enough for the busiest ten seconds, as far as the host's cores go."""
    cpu_s = _REQUEST_S + requests.output_tokens * _OUTPUT_TOKEN_S + requests.prompt_tokens * _PROMPT_TOKEN_S
    busiest_s = np.bincount((requests.at_s // _WINDOW_S).astype(np.int64), cpu_s, minlength=1).max()
    cores = busiest_s / min(max(duration_s, 1), _WINDOW_S)
    return max(1, min(math.ceil(cores / _BUSY_SHARE), os.cpu_count() or 1, MAX_PROCESSES))


def raise_open_file_limit(sockets: int) -> None:
    """Where it cannot be raised far enough, the requests that find no socket make the probe void."""
    for wanted in (sockets + 1024, _MACOS_OPEN_MAX):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return
