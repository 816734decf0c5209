"""Undoes what Ray, and the way that we start it, do to the user's environment."""

import json
import os

from ..core.devices import USER_ENV


def restore_home() -> None:
    """The embedded Ray runs under a HOME of its own. Caches and credentials are under the real one."""
    if home := json.loads(os.environ.get(USER_ENV, "{}")).get("HOME"):
        os.environ["HOME"] = home


def user_environment() -> dict[str, str]:
    """For an engine. It holds nothing of Ray's: neither its token nor its limit of one thread."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    if "RAY_RAYLET_PID" in os.environ:
        env.pop("PYTHONBREAKPOINT", None)
        if env.get("OMP_NUM_THREADS") == "1":  # any other value is the admin's
            del env["OMP_NUM_THREADS"]
    originals: dict[str, str] = json.loads(env.pop(USER_ENV, "{}"))
    return env | originals
