from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def shared_data(relative):
    """A path under the public data that may lie beside the checkout."""
    if not (DATA / relative).exists():
        pytest.skip(f"../shared/data/{relative} is absent")
    return DATA / relative
