"""Opens the ledger: the embedded server, the one at a URL, or a cluster's through its Jobs API."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis import Redis, RedisError
from redis.connection import parse_url

from ...core.errors import InputError
from ...core.ledger import Ledger
from ..jobs.address import is_jobs_address, split_address
from ..jobs.inside import this_job
from .embedded import embedded_link
from .link import Link, client_for
from .store import RedisLedger
from .writer import Timing

# No part of a bad URL is quoted, since there is no telling which part is the password.
_BAD_URL = (
    "The ledger URL (--ledger or FLEETTUNE_LEDGER) is not valid. Write it as redis://HOST:6379/0, "
    "rediss://HOST:6379/0 or unix:///PATH. Percent-encode any of / ? # @ [ ] in a password, "
    "or put the password in FLEETTUNE_LEDGER_PASSWORD."
)
_NOT_IN_A_JOB = (
    "A submitted job needs a ledger that outlives it, and the embedded one would not. Give --ledger "
    "redis://HOST:6379/0, or set FLEETTUNE_LEDGER where the head's Ray is started."
)
_TRY_DIRECT_S = 1.0


@contextmanager
def open_ledger(url: str | None, timing: Timing | None = None) -> Iterator[Ledger]:
    """With no URL, the embedded one. With a Jobs address, the cluster's, which can then only be read."""
    jobs, behind = split_address(url) if url and is_jobs_address(url) else (None, url)
    with ExitStack() as stack:
        ledger: Ledger
        if jobs and not (behind and _is_reachable(behind)):
            from .through_jobs import JobsLedger

            ledger = JobsLedger(jobs, behind)
        else:
            ledger = stack.enter_context(open_redis(behind, timing))
        yield ledger


@contextmanager
def open_redis(url: str | None, timing: Timing | None = None) -> Iterator[RedisLedger]:
    """For work that needs the server itself. Writers that are still open are closed with it."""
    if url and is_jobs_address(url) and not (url := split_address(url)[1]):
        raise InputError(
            "This needs the ledger's own address, not the Jobs API's. Give --ledger redis://HOST:6379/0, "
            "or run the command on the head."
        )
    if not url and this_job():
        raise InputError(_NOT_IN_A_JOB)
    with (
        _remote_link(url.strip()) if url else embedded_link() as link,
        closing(RedisLedger(link, timing or Timing(), is_embedded=not url)) as ledger,
    ):
        yield ledger


def without_password(url: str) -> str:
    """Fit to be shown by the Jobs API. A user name and the options stay."""
    _client(url.strip())  # Only in a valid URL is it certain where the password is.
    parts = urlsplit(url.strip())
    user = f"{parts.username}@" if parts.username else ""
    query = urlencode([pair for pair in parse_qsl(parts.query) if "password" not in pair[0]])
    return f"{parts.scheme}://{user}{parts.netloc.rpartition('@')[2]}{parts.path}{'?' * bool(query)}{query}"


def url_on_cluster(asked: str | None, last_used: str | None = None) -> str | None:
    """In a job, the URL to open. `asked` came with no password; the node's own URL for that server may have one."""
    own = os.environ.get("FLEETTUNE_LEDGER", "").strip()
    if is_jobs_address(own):
        own = ""
    if asked and not (own and _client(own)[1] == _client(asked)[1]):
        return asked
    return own or last_used


def _is_reachable(url: str) -> bool:
    client, _ = _client(url.strip(), socket_connect_timeout=_TRY_DIRECT_S)
    with client, suppress(RedisError):
        return bool(client.ping())
    return False


def _client(url: str, **overrides: float) -> tuple[Redis, str]:
    try:
        options, location = _parse(url)
        client = client_for(options | overrides)
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)  # Checks options.
    except (ValueError, TypeError):
        raise InputError(_BAD_URL) from None
    return client, location


@contextmanager
def _remote_link(url: str) -> Iterator[Link]:
    client, location = _client(url)
    with client:
        link = Link(client, location)
        link.call(lambda client: client.ping(), patience_s=0)  # A wrong address should fail at once.
        yield link


def _parse(url: str) -> tuple[dict[str, Any], str]:
    url = re.sub(r"^\w+(?=://)", lambda scheme: scheme[0].lower().replace("valkey", "redis"), url)
    parts = urlsplit(url)
    options: dict[str, Any] = dict(parse_url(url))  # type: ignore[no-untyped-call]
    if password := os.environ.get("FLEETTUNE_LEDGER_PASSWORD"):
        options.setdefault("password", password)
    if parts.scheme == "unix":
        if not parts.path or parts.hostname or parts.netloc.rpartition("@")[2]:
            raise ValueError
        return options, f"unix://{parts.path}"
    # The library would take these for localhost or database 0, and part of a password for the port.
    if not parts.hostname or not re.fullmatch(r"/?\d*/?", parts.path) or parts.fragment:
        raise ValueError
    if "@" in parts.query and "password" not in options:
        raise ValueError
    return options, f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{options.get('db', 0)}"
