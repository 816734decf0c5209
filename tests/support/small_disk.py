"""A small file system that only one command sees, and that a test can fill."""

import errno
import subprocess
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

_MOUNT = 'mkdir -p "$0" && mount -t tmpfs -o size=8m tmpfs "$0" && cd "$PWD" && exec "$@"'


def on_small_disk(folder):
    """To put before a command."""
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, str(folder)]


@cache
def can_mount():
    with suppress(OSError), TemporaryDirectory() as folder:
        return subprocess.run([*on_small_disk(folder), "true"], capture_output=True).returncode == 0
    return False


@contextmanager
def filled(pid, folder):
    """`pid` is a process that sees the disk."""
    ballast = Path(f"/proc/{pid}/root{folder}/ballast")
    try:
        ballast.write_bytes(bytes(16 << 20))
    except OSError as error:
        assert error.errno == errno.ENOSPC
    else:
        raise AssertionError(f"{folder} is not on a small disk")
    try:
        yield
    finally:
        ballast.unlink(missing_ok=True)
