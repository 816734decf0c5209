"""Keys and passwords that a study wrote under `env`, `argv` or `config`, where they are recorded."""

import re
from collections.abc import Collection
from itertools import pairwise
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from ...core.engines.spec import EngineSpec

Value = TypeVar("Value")

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(?:(?:api|access|secret|private|license).?key|secret|passw(?:or)?d|credentials?"
    r"|(?:^-*|hf.|hub.|auth.|access.|api.|bearer.|session.)token)$",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s@]*:[^/\s@]+@")
# Hiding a shorter text everywhere would also hide words and numbers that are no secret.
_SHORTEST = 6


def recorded_secrets(engine: EngineSpec) -> dict[str, str]:
    """Each value that looks like a secret, and the name of a variable that could hold it."""
    settings = [
        *engine.env.items(),
        *engine.config.items(),
        *((flag, value) for flag, values in engine.tune.items() for value in values),
        *((flag, value) for flag, value in pairwise(engine.argv) if flag[:1] == "-" and value[:1] != "-"),
        *(word.partition("=")[::2] if "=" in word else ("URL", word) for word in engine.argv),
    ]
    found: dict[str, str] = {}
    for name, value in settings:
        if not isinstance(value, str) or len(value) < _SHORTEST:
            continue
        if _SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value):
            variable = re.sub(r"^(?=\d|$)|\W", "_", name.lstrip("-"), flags=re.ASCII)
            found.setdefault(value, variable if name in engine.env else variable.upper())
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


def hide(value: Value, secrets: Collection[str]) -> Value:
    """The value with each secret blanked out of every text in it."""
    hidden: Any = value
    if not secrets:
        return value
    if isinstance(value, BaseModel):
        hidden = value.model_copy(update={name: hide(field, secrets) for name, field in value})
    elif isinstance(value, dict):
        hidden = {hide(key, secrets): hide(item, secrets) for key, item in value.items()}
    elif isinstance(value, list):
        hidden = [hide(item, secrets) for item in value]
    elif isinstance(value, str):
        for secret in secrets:
            hidden = hidden.replace(secret, HIDDEN)
    return cast(Value, hidden)
