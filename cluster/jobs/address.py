"""Telling the Jobs API's address from the others, and finding the ledger behind it."""

import os
from urllib.parse import urlsplit

from ...core.errors import InputError

_BEHIND = "#ledger="


def is_jobs_address(address: str | None) -> bool:
    return (address or "").strip().lower().startswith(("http://", "https://"))


def address_from_environment() -> str | None:
    """In the order in which `ray job` reads them."""
    return os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")


def checked_address(address: str) -> str:
    try:
        url = urlsplit(address.strip())
        valid = url.hostname and url.port != 0 and "@" not in address and not url.query
    except ValueError:
        valid = False
    if not valid or not url.geturl().isascii() or " " in url.geturl():
        # It is not quoted, since it may hold a password.
        raise InputError(
            "The Jobs address is not valid. Write it as http://HEAD:8265, with no user or password: "
            "the token goes in RAY_AUTH_TOKEN, and a proxy's headers in RAY_JOB_HEADERS."
        )
    # A browser's address bar ends in a route such as #/overview.
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"


def ledger_address(ledger: str | None, ray: str | None) -> str | None:
    """What to give `open_ledger`: with a Jobs address, the ledger is the one that the cluster sees."""
    if ray is None or not is_jobs_address(ray) or is_jobs_address(ledger):
        return ledger
    return f"{ray.strip()}{_BEHIND}{ledger.strip()}" if ledger else ray


def split_address(address: str) -> tuple[str, str | None]:
    """Undoes `ledger_address`."""
    jobs, _, ledger = address.partition(_BEHIND)
    return jobs, ledger or None
