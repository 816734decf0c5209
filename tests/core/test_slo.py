import numpy as np
import pytest
from pydantic import ValidationError

from fleettune.core.slo import Slo

STEPS = [{"up_to_tokens": 100, "ms": 50}, {"up_to_tokens": 1000, "ms": 300}]


@pytest.mark.parametrize(
    ("ttft_ms", "limits", "words"),
    [
        (None, [np.inf] * 4, "completion for 95%"),
        (200, [200] * 4, "TTFT ≤ 200 ms for"),
        (STEPS, [50, 300, 300, 300], "50/300 ms by prompt length"),
        ([*STEPS, {"ms": 900}], [50, 300, 300, 900], "50/300/900"),
        ([{"ms": 7}], [7] * 4, "7 ms"),
        ({"base_ms": 10, "per_token_ms": 0.5}, [60, 60.5, 510, 510.5], "10 ms + 0.5 ms per prompt token"),
    ],
)
def test_each_form_of_the_ttft_limit(ttft_ms, limits, words):
    slo = Slo(ttft_ms=ttft_ms)
    assert slo.ttft_limits_ms(np.array([100, 101, 1000, 1001])).tolist() == limits
    assert words in slo.describe()
    assert Slo.model_validate_json(slo.model_dump_json()) == slo


@pytest.mark.parametrize(
    "fields",
    [
        {"ttft_ms": 0},
        {"ttft_ms": []},
        {"ttft_ms": STEPS[::-1]},
        {"ttft_ms": [{"ms": 1}, {"ms": 2}]},
        {"ttft_ms": {"base_ms": 1}},
        {"tpot_ms": float("nan")},
        {"e2e_ms": -1},
        {"pass_rate": 0},
        {"pass_rate": 95},
        {"ttft": 100},
    ],
    ids=str,
)
def test_a_limit_that_makes_no_sense_is_refused(fields):
    with pytest.raises(ValidationError):
        Slo(**fields)
