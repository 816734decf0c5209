"""The trace that a `workload` section describes: read or generated, then filtered and scaled."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from .profile import INSTANT_S
from .spec import SyntheticTrace, WorkloadSpec
from .synthetic import generate
from .trace import Trace

_FILTERS = (
    ("min_input_tokens", "prompt_tokens", np.less),
    ("max_input_tokens", "prompt_tokens", np.greater),
    ("min_output_tokens", "output_tokens", np.less),
    ("max_output_tokens", "output_tokens", np.greater),
)


def load_trace(spec: WorkloadSpec, model: str | None) -> tuple[Trace, list[str]]:
    """The trace, and notes on what was assumed or dropped. Time 0 is the first request before any filter."""
    notes: list[str] = []
    if isinstance(spec.trace, SyntheticTrace):
        trace = generate(spec.trace)
    else:
        from .reader import read_trace  # Workers take a workload ready-made, and need no polars.

        trace, notes = read_trace(Path(spec.trace), spec, model)
    for setting, column, outside in _FILTERS:
        tokens, limit = getattr(trace, column), getattr(spec, setting)
        if limit is None or not (dropped := outside(tokens, limit)).any():
            continue
        if dropped.all():
            raise InputError(
                f"{setting} of {limit} leaves no request: they have {tokens.min()} to {tokens.max()} "
                f"{column.replace('_', ' ')}. Loosen the filter."
            )
        notes.append(f"Dropped {dropped.sum():,} of {len(trace):,} rows for {setting} of {limit}.")
        trace = trace.take(np.flatnonzero(~dropped))
    if spec.output_tokens:
        trace = replace(trace, output_tokens=np.full(len(trace), spec.output_tokens))
    if not trace.span_s:
        notes.append(f"Every request arrives at one instant, so the rate is taken over {INSTANT_S:g} s.")
    return replace(trace, at_s=trace.at_s * spec.time_scale), notes
