"""Keeping the values of `engine.secrets` out of logs.

Run as a module, this becomes the engine, with a filter between its output and its log. A secret thus
never reaches the disk, even if the trial is killed.
"""

import os
import signal
import socket
import sys
from collections.abc import Iterable, Sequence

from ...core.errors import InputError
from ..environment import user_environment


def read_secrets(names: Sequence[str]) -> dict[str, str]:
    env = user_environment()
    if missing := [name for name in names if not env.get(name)]:
        raise InputError(
            f"engine.secrets names {', '.join(missing)}, which is not set on {socket.gethostname()}. "
            "Export it where that node's Ray is started."
        )
    return {name: env[name] for name in names}


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Each line of a secret is hidden separately, since logs are filtered line by line."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()} - {""}
    for line in sorted(lines, key=len, reverse=True):
        text = text.replace(line, "***")
    return text


def filtered_argv(argv: list[str], names: Sequence[str]) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, ",".join(names), *argv] if names else argv


def _become(names: str, argv: list[str]) -> None:
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.close(writing)
        # The filter outlasts the engine, to pass on its last words.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        secrets = [os.environ[name] for name in names.split(",")]
        with os.fdopen(reading, errors="replace") as output:
            for line in output:
                print(scrub(line, secrets), end="", flush=True)
        return
    os.dup2(writing, 1)
    os.dup2(writing, 2)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    _become(sys.argv[1], sys.argv[2:])
