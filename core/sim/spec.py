"""Settings of the `simulated` engine."""

from typing import Literal

from pydantic import Field, NonNegativeFloat

from ..record import Spec


class SimulatedSpec(Spec):
    clock: Literal["virtual", "real"] = "virtual"
    """`virtual` needs no Ray and takes seconds. `real` launches a server on the ordinary actor path."""
    noise: NonNegativeFloat = 0.02
    """Relative deviation of step times."""
    seed: int = Field(0, ge=0)
