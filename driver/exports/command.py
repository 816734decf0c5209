"""The winner as one line for a POSIX shell."""

import shlex

from ..study.wording import comments
from .winner import USUAL_PORT, Options, Winner


def launch_command(winner: Winner, options: Options) -> tuple[str, list[str]]:
    engine, config = winner.engine, winner.trial.config
    argv = engine.argv(config)
    if options.host or options.port:
        host, port = options.host or "127.0.0.1", options.port or USUAL_PORT
        argv = engine.serving_argv(config, host, port, winner.served_name)

    def quoted(word: str) -> str:
        parts = winner.split_at_secrets(word)
        texts = (
            f'"${{{part}:?}}"' if number % 2 else shlex.quote(part)
            for number, part in enumerate(parts)
            if part
        )
        return "".join(texts) or "''"

    words = [*with_env(winner), *map(quoted, argv)]
    header = comments(winner.describe()[:1]) if winner.labels else ""
    return f"{header}{' '.join(words)}\n", [*winner.describe()[bool(header) :], *needed_variables(winner)]


def with_env(winner: Winner) -> list[str]:
    settings = [shlex.quote(f"{name}={value}") for name, value in winner.env.items()]
    return ["env", *settings] if settings else []


def needed_variables(winner: Winner) -> list[str]:
    names = ", ".join(winner.secret_variables)
    return [f"Secrets are left out. Set these in the server's environment: {names}."] if names else []
