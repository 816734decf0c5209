"""A study of a real llama-server on this host, sized so that it takes a few minutes anywhere."""

import json
from collections.abc import Callable
from dataclasses import replace

from ..core.devices import Device, DeviceBusy
from ..core.engines.spec import EngineSpec
from ..core.errors import FleettuneError, InputError
from ..core.paths import home_dir
from ..core.programs import find_program
from ..core.slo import Slo
from ..core.spec import Budget, Hardware, Search, Study
from ..core.traces.spec import SyntheticTrace, WindowSpec, WorkloadSpec
from ..workers.gguf_build import demo_model
from ..workers.inventory import cpu_device, local_devices
from ..workers.seat import Seat
from .study.result import StudyResult
from .tuning import Progress, check_study, tune_checked

PROMPT_TOKENS = 64
OUTPUT_TOKENS = 12
PROBE_S = 6
MEASURE_TIMEOUT_S = 300
INDICATIVE = "The demo's probes last only seconds, so its figures are indicative."


def demo(
    *,
    gpu: bool = False,
    ledger: str | None = None,
    progress: Progress | None = None,
    announce: Callable[[str], None] = lambda text: None,
) -> StudyResult:
    device = next((each for each in local_devices() if each.is_gpu), None) if gpu else cpu_device()
    if device is None:
        raise InputError("--gpu needs an NVIDIA GPU, and this host has none.")
    announce("Fetching llama.cpp and SmolLM2-135M, unless they are cached.")
    model = str(demo_model())
    prefill_ms, token_ms = _measure_host(model, device)
    announce(
        f"Alone on {device.label}, {PROMPT_TOKENS} prompt tokens take {prefill_ms:.0f} ms "
        f"and an output token {token_ms:.1f} ms. The SLO is scaled to that."
    )
    checked = check_study(demo_study(model, device, prefill_ms, token_ms))
    return tune_checked([replace(checked, notes=(INDICATIVE,))], ray=None, ledger=ledger, progress=progress)[
        0
    ]


def demo_study(model: str, device: Device, prefill_ms: float, token_ms: float) -> Study:
    request_ms = prefill_ms + OUTPUT_TOKENS * token_ms
    trace = SyntheticTrace(
        request_rate=round(500 / request_ms, 2),
        duration_s=20 * PROBE_S,
        prompt_tokens=PROMPT_TOKENS,
        prompt_sigma=0.3,
        output_tokens=OUTPUT_TOKENS,
        output_sigma=0.2,
        interarrival_cv=0.7,
    )
    return Study(
        name="demo",
        model=model,
        engine=EngineSpec(kind="llama-server"),
        hardware=Hardware(gpu=device.name if device.is_gpu else "cpu", max_gpus=1),
        workload=WorkloadSpec(trace=trace, window=WindowSpec(duration_s=PROBE_S)),
        slo=Slo(
            ttft_ms=max(round(8 * request_ms, -1), 100), tpot_ms=max(round(2 * token_ms), 3), pass_rate=0.9
        ),
        search=Search(tolerance=0.15, min_requests=10, max_probe_s=3 * PROBE_S, confirm_rounds=2),
        budget=Budget(trials=5, gpu_minutes=5.5),
    )


def _measure_host(model: str, device: Device) -> tuple[float, float]:
    """Milliseconds for one prompt, and for one output token."""
    program = find_program("llama-bench", gpu=device.is_gpu)
    try:
        seat = Seat.take([device], "demo")
    except DeviceBusy as busy:
        raise FleettuneError(f"The demo needs {device.label} to itself: {busy}") from None
    with seat:
        log, output = seat.log_dir / "demo-llama-bench.log", home_dir() / "demo-llama-bench.json"
        output.unlink(missing_ok=True)
        flags = {"-m": model, "-p": PROMPT_TOKENS, "-n": OUTPUT_TOKENS, "-r": 5, "-o": "json"}
        flags["-ngl"] = 999 if device.is_gpu else 0
        argv = [str(program), *(str(part) for flag in flags.items() for part in flag)]
        if seat.spawn(argv, log_path=log, stdout_path=output).wait(MEASURE_TIMEOUT_S) != 0:
            raise FleettuneError(f"llama-bench could not measure this host. Its log is {log}.")
    prompt, generation = json.loads(output.read_bytes())
    return 1000 * PROMPT_TOKENS / prompt["avg_ts"], 1000 / generation["avg_ts"]
