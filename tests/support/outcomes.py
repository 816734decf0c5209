import numpy as np

from fleettune.core.outcomes import Outcomes, Status
from support.socket_server import requests_at


def make_outcomes(count, **columns):
    """Requests a second apart that completed, each with 11 tokens, but for the columns given."""
    outcomes = Outcomes.unsent(requests_at(np.arange(count), 100, 11))
    usual = {
        "status": Status.COMPLETE,
        "lag_ms": 0,
        "ttft_ms": 100,
        "tpot_ms": 10,
        "e2e_ms": 200,
        "output_tokens": 11,
    }
    for name, values in (usual | columns).items():
        getattr(outcomes, name)[:] = values
    return outcomes
