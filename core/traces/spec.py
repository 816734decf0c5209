"""The `workload` section of a study."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, Tag

from ..record import Spec


class WindowSpec(Spec):
    start_s: NonNegativeFloat = 0
    """Seconds after the trace's first request."""
    duration_s: PositiveFloat


class SyntheticTrace(Spec):
    """Traffic that is generated, with log-normal lengths."""

    request_rate: PositiveFloat = 2.0
    duration_s: PositiveFloat = 240
    prompt_tokens: PositiveInt = 1024
    """The median."""
    prompt_sigma: NonNegativeFloat = 0.6
    output_tokens: PositiveInt = 128
    """The median."""
    output_sigma: NonNegativeFloat = 0.5
    prefix_reuse: float = Field(0, ge=0, lt=1)
    """Roughly the share of prompt tokens that repeat an earlier prompt's start."""
    interarrival_cv: NonNegativeFloat = 1.0
    """0 is evenly spaced, 1 is Poisson, more is bursty."""
    seed: int = Field(0, ge=0)


def _trace_form(value: Any) -> str:
    return "<synthetic>" if isinstance(value, dict | SyntheticTrace) else "<file>"


class WorkloadSpec(Spec):
    trace: Annotated[
        Annotated[str, Tag("<file>")] | Annotated[SyntheticTrace, Tag("<synthetic>")],
        Discriminator(_trace_form),
    ]
    """A trace file, or the settings of a synthetic one."""
    columns: dict[str, str] = {}
    """Our field names mapped to the file's columns, for formats that are not recognised."""
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    block_tokens: PositiveInt | None = None
    """Tokens per hash id."""
    tokenizer: str | None = None
    """Hub id or folder whose tokenizer measures a text log. The study's model by default."""
    request_rate: PositiveFloat | None = None
    """Requests per second to generate for a file that has no times."""
    window: WindowSpec | None = None
    min_input_tokens: PositiveInt | None = None
    max_input_tokens: PositiveInt | None = None
    min_output_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    output_tokens: PositiveInt | None = None
    """Replaces every request's output length."""
    time_scale: PositiveFloat = 1.0
    """Multiplies arrival times, so 0.1 replays ten times as fast."""
