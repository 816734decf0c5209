"""Where state and downloads live."""

import os
from pathlib import Path

import platformdirs


def home_dir() -> Path:
    """State: the embedded ledger, engine logs."""
    return _private(os.environ.get("FLEETTUNE_HOME") or platformdirs.user_state_dir("fleettune"))


def cache_dir() -> Path:
    """Programs, models and digests. All of it can be fetched again."""
    return _private(os.environ.get("FLEETTUNE_CACHE") or platformdirs.user_cache_dir("fleettune"))


def _private(folder: str) -> Path:
    path = Path(folder).expanduser().resolve()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path
