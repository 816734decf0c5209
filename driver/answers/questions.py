"""What can be asked of a study that has already been measured."""

from pydantic import Field, PositiveFloat

from ...core.record import Spec
from ...core.slo import Slo


class Questions(Spec):
    ttft_ms: PositiveFloat | None = None
    """Replaces the study's limit, as do the next three. What is left out stays as it was."""
    tpot_ms: PositiveFloat | None = None
    e2e_ms: PositiveFloat | None = None
    pass_rate: float | None = Field(None, gt=0, le=1)
    target_rate: float | None = Field(None, ge=1e-6, le=1e9)
    """Requests per second, over all replicas."""
    gpu_price: float | None = Field(None, gt=0, le=1e12)
    """Per GPU-hour."""

    def other_slo(self, slo: Slo) -> Slo | None:
        changes = self.model_dump(include=set(Slo.model_fields), exclude_none=True)
        return slo.replace(**changes) if changes else None
