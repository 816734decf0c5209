"""Errors that users see as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class FleettuneError(Exception):
    """The job could not be done. The command line exits with status 1."""


class InputError(FleettuneError):
    """The user's file or argument is at fault. The command line exits with status 2."""


def nearest_name(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name closest to `name`, or else lists some."""
    by_lower = {choice.lower(): choice for choice in valid}
    if close := get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5):
        return f"Did you mean '{by_lower[close[0]]}'?"
    names = sorted(by_lower.values())
    return f"Valid: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}." if names else ""
