import numpy as np
import pytest

from fleettune.core.confirmation import conclude


def concluded(winner, baseline=None, tolerance=0.02):
    return conclude({5: winner} | ({1: baseline} if baseline else {}), 5, tolerance, held_out=True)


@pytest.mark.parametrize(
    ("winner", "baseline", "outcome", "recommended"),
    [
        ([15, 16, 14], [10, 10.5, 9.5], "better", 5),
        ([10.4, 9.8, 10.5], [10, 10, 10], "tie", 1),
        ([8, 8.1, 7.9], [10, 10, 10], "worse", 1),
        ([15, None, 14], [10, 10, 10], "failed", 1),
        ([15, None, 14], None, "failed", 5),
        ([15, 16, 14], [10, None, 10], "better", 5),
        ([15, 16, 14], None, "alone", 5),
    ],
)
def test_outcomes(winner, baseline, outcome, recommended):
    confirmation = concluded(winner, baseline)
    assert (confirmation.outcome, confirmation.recommended.trial) == (outcome, recommended)


def test_rounds_that_agree_on_a_coarse_grid_do_not_make_one_step_a_gain():
    assert concluded([11, 11], [10, 10], tolerance=0.1).outcome == "tie"


def test_the_interval_and_the_safe_rate_cover_as_often_as_they_say():
    draws = np.exp(np.random.default_rng(0).normal(0, 0.05, (3000, 4)))
    results = [concluded(list(row[:3]), tolerance=0.001).winner for row in draws]
    covered = np.mean(
        [each.request_rate_per_gpu.low < 1 < each.request_rate_per_gpu.high for each in results]
    )
    held = np.mean([each.safe_rate_per_gpu < row[3] for each, row in zip(results, draws, strict=True)])
    assert covered == pytest.approx(0.90, abs=0.02)
    assert held == pytest.approx(0.95, abs=0.015)


def test_the_safe_rate_is_not_above_what_the_search_saw_fail():
    alone, told = (conclude({5: [11, 11.1, 10.9]}, 5, 0.01, True, seen).winner for seen in ({}, {5: 8}))
    assert told.safe_rate_per_gpu < 8 < alone.safe_rate_per_gpu
    assert told.request_rate_per_gpu == alone.request_rate_per_gpu
