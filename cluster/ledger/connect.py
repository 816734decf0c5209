"""Opens the ledger: the embedded server, or the one at a URL."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from redis.connection import parse_url

from ...core.errors import InputError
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


@contextmanager
def open_ledger(url: str | None, timing: Timing | None = None) -> Iterator[RedisLedger]:
    """With no URL, the embedded one. Writers that are still open are closed with it."""
    with (
        _remote_link(url.strip()) if url else embedded_link() as link,
        closing(RedisLedger(link, timing or Timing(), is_embedded=not url)) as ledger,
    ):
        yield ledger


@contextmanager
def _remote_link(url: str) -> Iterator[Link]:
    try:
        options, location = _parse(url)
        client = client_for(options)
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)  # Checks options.
    except (ValueError, TypeError):
        raise InputError(_BAD_URL) from None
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
