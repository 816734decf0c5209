import pytest

from fleettune.core.bench.log import failure_cause, read_placement, read_placements
from fleettune.core.bench.output import Row
from fleettune.core.bench.verdicts import make_report
from fleettune.core.devices import Device, Telemetry
from support.bench_reports import l4
from support.llama_bench import CPU_LOG, both, gpu_log, row
from support.shared import shared_data

LOG_2023 = "llm_load_tensors: offloaded 35/35 layers to GPU\nllm_load_tensors: VRAM used: 3577.55 MB\n"


def report_of(rows=None, log="", device=None, **evidence):
    return make_report([Row(**each) for each in rows or both()], read_placement(log), device, **evidence)


@pytest.mark.parametrize(
    ("log", "echoed", "ran_on"),
    [
        (gpu_log(), {}, "gpu"),
        (LOG_2023, {}, "gpu"),
        (gpu_log(20), {}, "partial"),
        (gpu_log(), {"n_cpu_moe": 10}, "partial"),
        (CPU_LOG, {}, "cpu"),
        (gpu_log(buffers=("CUDA_Host", "CPU_REPACK")), {}, "cpu"),
        ("", {}, "unknown"),
        ("", {"gpu_info": ""}, "cpu"),
        ("", {"n_gpu_layers": 0}, "cpu"),
        ("", {"backends": "BLAS", "gpu_info": ""}, "cpu"),
        ("", {"backends": "MTL,BLAS", "gpu_info": ""}, "unknown"),
    ],
)
def test_where_it_ran_comes_from_evidence_and_not_from_the_request(log, echoed, ran_on):
    report = report_of(both(**echoed), log)
    assert report.ran_on == ran_on
    assert (report.gpu_name is None) == (ran_on == "cpu")


def test_the_cpu_is_a_fallback_only_where_a_gpu_was_asked():
    cpu = Device(uuid="CPU-1", name="Test CPU", is_gpu=False)
    assert report_of(log=CPU_LOG, device=l4()).fell_back
    assert not report_of(both(n_gpu_layers=0), CPU_LOG, l4()).fell_back
    assert not report_of(both(gpu_info=""), CPU_LOG, cpu).fell_back


@pytest.mark.parametrize(
    ("log", "peak_gib", "ran_on"),
    [(gpu_log(), 4.2, "gpu"), (gpu_log(), 0.1, "unknown"), ("", 0.1, "unknown")],
)
def test_the_devices_memory_must_bear_out_the_log(log, peak_gib, ran_on):
    assert report_of(log=log, device=l4(), telemetry=Telemetry(peak_memory_gib=peak_gib)).ran_on == ran_on


@pytest.mark.parametrize(
    ("spread", "unstable", "word"), [(0.5, False, ""), (2, False, "noisy"), (8, True, "unstable")]
)
def test_variation_warns_well_before_it_is_unstable(spread, unstable, word):
    report = report_of([row("pp512"), row(rates=(50 - spread, 50, 50 + spread))], gpu_log())
    assert report.unstable == unstable
    assert [word in warning for warning in report.warnings] == [True] * bool(word)


@pytest.mark.parametrize(("active_bytes", "above"), [(4e9, False), (7e9, True)])
def test_the_bandwidth_ceiling(active_bytes, above):
    report = report_of(log=gpu_log(), device=l4(), active_bytes=int(active_bytes))
    assert (report.above_ceiling, report.bandwidth_share) == (above, pytest.approx(50 * active_bytes / 300e9))


def test_a_real_log_shows_the_cpu_and_no_cause_of_failure():
    log = shared_data("llama-bench/2026_b9222_cpu.verbose-stderr.txt").read_text()
    assert read_placements(log)["smol-q8.gguf"].ran_on == "cpu"
    assert failure_cause(log + "main: error: failed to load model") == "main: error: failed to load model"
