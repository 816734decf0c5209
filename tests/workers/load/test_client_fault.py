import pytest

from fleettune.core.probe import ProbePlan
from fleettune.core.slo import Slo
from fleettune.workers.load.client_fault import client_fault
from support.outcomes import make_outcomes

PLAN = ProbePlan(load=1)
SLO = Slo(ttft_ms=150, tpot_ms=20, pass_rate=1)


@pytest.mark.parametrize(("late", "void"), [(5, False), (6, True)])
def test_more_than_a_twentieth_sent_late_is_void_whatever_the_slo(late, void):
    outcomes = make_outcomes(100, lag_ms=[251] * late + [1] * (100 - late))
    assert bool(client_fault(outcomes, PLAN, Slo(), [[]])) == void


@pytest.mark.parametrize(
    ("columns", "pauses", "void"),
    [
        ({"ttft_ms": [100, 200], "lag_ms": [0, 100]}, [[]], True),
        ({"ttft_ms": [900, 200], "lag_ms": [0, 100]}, [[]], False),
        ({"ttft_ms": [100, 151], "lag_ms": [0, 2]}, [[]], False),
        ({"ttft_ms": [100, 140], "lag_ms": [0, 100]}, [[]], False),
        ({"ttft_ms": [100, 200]}, [[(1.05, 1.199)]], True),
        ({"ttft_ms": [100, 200]}, [[(0.5, 0.9), (1.3, 1.9)]], False),
        ({"ttft_ms": [100, 200]}, [[(1.05, 1.199)], []], False),
        ({"tpot_ms": [10, 50], "e2e_ms": [200, 600]}, [[], [(1.15, 1.599)]], True),
    ],
    ids=[
        "sent late",
        "fails anyway",
        "usual lag",
        "passes anyway",
        "read late",
        "paused at other times",
        "another sender paused",
        "last token read late",
    ],
)
def test_a_failure_that_our_own_delay_explains_is_void(columns, pauses, void):
    assert bool(client_fault(make_outcomes(2, **columns), PLAN, SLO, pauses)) == void
