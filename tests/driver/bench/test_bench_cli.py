import pytest

from support.cli import cli_json, run_cli
from support.llama_bench import both, jsonl

pytestmark = pytest.mark.live


def test_the_real_llama_bench_on_this_host(home, tmp_path):
    (tmp_path / "one.yaml").write_text("bench: {models: [demo], devices: {gpu: cpu}, repetitions: 2}")
    (report,) = cli_json("bench", "run", tmp_path / "one.yaml")
    assert (report["ran_on"], report["gpu_name"], report["ngl"], report["cached"]) == (
        "cpu",
        None,
        999,
        False,
    )
    assert len(report["pp512"]["samples"]) == len(report["tg128"]["samples"]) == 2
    assert "model buffer size" in (home / report["log"]).read_text()
    (advice,) = cli_json("bench", "recommend", "demo", "--gpu", "cpu")
    assert (advice["basis"], advice["tokens_per_s"]) == ("measured", report["tg128"]["mean"])


def test_import_then_a_check_for_cron(tmp_path):
    for number, speed in enumerate((50, 51, 52, 30)):
        (tmp_path / f"host{number}.jsonl").write_text(jsonl(both(speed)))
    assert run_cli("bench", "import", *tmp_path.glob("*.jsonl")).returncode == 0
    checked = run_cli("bench", "fleet", "--check")
    assert checked.returncode == 1
    assert "slow: host3" in checked.stdout


def test_a_mistyped_model_is_bad_input(tmp_path):
    result = run_cli("bench", "run", "absent.gguf", "--models-dir", tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "has no model 'absent.gguf'" in result.stderr
