"""Whether a model fits a device, and what to do if it does not."""

from typing import Literal

from ..devices import Device
from ..gguf_header import GgufHeader
from ..record import Record
from .memory import Allocation, active_bytes, estimate, on_gpu
from .refusal import Refusal
from .spec import ALL_LAYERS

FitVerdict = Literal["FITS", "TIGHT", "OVER"]

_GIB = 1 << 30
_TIGHT_ABOVE = 0.9
_DRIVER_GIB = 0.4  # The CUDA context and its libraries, which llama.cpp does not count.


class Fit(Record):
    model_name: str
    device: str
    verdict: FitVerdict
    source: Literal["llama-fit-params", "header"]
    context_tokens: int
    weights_gib: float
    kv_cache_gib: float
    compute_gib: float
    needed_gib: float
    memory_gib: float
    model_bytes: int
    active_bytes: int
    advice: str | None = None


def judge_fit(
    model_name: str,
    header: GgufHeader,
    device: Device,
    memory_gib: float,
    context_tokens: int,
    offload: int = ALL_LAYERS,
    flash_attention: bool = True,
    dry_load: Allocation | None = None,
) -> Fit:
    """`dry_load` is llama.cpp's own account of the whole model, where there is one."""
    whole = dry_load or estimate(header, context_tokens, flash_attention)

    def held(layers: int) -> Allocation:
        return on_gpu(whole, header, layers) if device.is_gpu else whole

    def needed_gib(layers: int) -> float:
        return held(layers).total / _GIB + (_DRIVER_GIB if device.is_gpu else 0)

    needed, part = needed_gib(offload), held(offload)
    verdict: FitVerdict = (
        "OVER" if needed > memory_gib else "TIGHT" if needed > _TIGHT_ABOVE * memory_gib else "FITS"
    )
    advice = None
    if verdict == "OVER":
        room_gib = _TIGHT_ABOVE * memory_gib - needed
        ways = []
        if (cache_gib := part.kv_cache / _GIB) + room_gib > 0:
            ways.append(f"a context under {int(context_tokens * (1 + room_gib / cache_gib)):,} tokens")
        if (weights_gib := part.weights / _GIB + room_gib) > 0:
            ways.append(f"a smaller quantisation, under {weights_gib:.1f} GiB")
        fewer = range(min(offload, 256), 0, -1) if device.is_gpu else ()
        if layers := next((count for count in fewer if needed_gib(count) <= _TIGHT_ABOVE * memory_gib), None):
            ways.append(f"--offload {layers}, which leaves the other layers on the CPU")
        advice = f"Use {'; or '.join(ways or ['a smaller model or quantisation, and a shorter context'])}."
    return Fit(
        model_name=model_name,
        device=device.name,
        verdict=verdict,
        source="llama-fit-params" if dry_load else "header",
        context_tokens=context_tokens,
        weights_gib=part.weights / _GIB,
        kv_cache_gib=part.kv_cache / _GIB,
        compute_gib=part.compute / _GIB,
        needed_gib=needed,
        memory_gib=memory_gib,
        model_bytes=sum(tensor.size_bytes for tensor in header.tensors),
        active_bytes=active_bytes(header),
        advice=advice,
    )


def refusal_for(fit: Fit) -> Refusal | None:
    if fit.verdict != "OVER":
        return None
    return Refusal(
        code="OVER",
        message=f"OVER: {fit.model_name} needs {fit.needed_gib:.1f} GiB at {fit.context_tokens:,} tokens, "
        f"and {fit.device} has {fit.memory_gib:.1f} GiB. {fit.advice}",
    )
