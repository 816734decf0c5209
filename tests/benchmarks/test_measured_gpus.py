import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support.shared import shared_data


@pytest.fixture(scope="module")
def check():
    return SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "measured_gpus.py"))
    )


def test_fitted_on_one_tp_the_model_predicts_real_gpus_at_others(check):
    groups, _ = check.read_table(shared_data("measured/vllm_gpu_latency.csv"), staggered=False)
    rows = groups["Qwen3-32B, H100"]
    costs = check.fit_rows([row for row in rows if row.tp == 2])
    tpot_ratios = check.ratios([row for row in rows if row.tp != 2], costs)[:, 1]
    assert np.median(np.abs(tpot_ratios - 1)) <= 0.15
    picks = check.picks_of(rows, costs)
    assert check.losses(rows, picks).mean() <= 0.05 < check.losses(rows, check.always(rows, 4)).mean()


@pytest.mark.parametrize("name", ["RTX4090_Llama-3.1-8B", "RTXPRO6000_Qwen3-32B"])
def test_fitted_on_the_start_of_a_real_run_the_model_predicts_the_rest(check, name):
    run = check.read_run(shared_data(f"measured/runs/{name}"))
    ratios = run.predicted_ms(run.fit(slice(100))) / run.measured_ms
    assert np.median(np.abs(ratios[:, 100:] - 1), axis=1).max() < 0.1
