"""Two studies side by side."""

from collections.abc import Callable

from ..answers.compare import Comparison, Side
from ..study.wording import describe_gain, describe_value, figure
from .document import Block, Cell, Document, Headline, Section, Table, Text


def _confirmed(side: Side) -> str | None:
    rate = side.request_rate_per_gpu
    return f"{figure(rate.value)} ({figure(rate.low)} to {figure(rate.high)})" if rate else "unconfirmed"


_FIGURES: dict[str, Callable[[Side], str | None]] = {
    "State": lambda side: ", ".join([side.state, *side.labels]),
    "Confirmed rate (90% interval)": lambda side: _confirmed(side) if side.search_score else None,
    "Safe rate": lambda side: figure(side.safe_rate_per_gpu) if side.safe_rate_per_gpu else None,
    "Score in the search": lambda side: figure(side.search_score) if side.search_score else None,
    "Rates are in": lambda side: side.unit,
    "Gain over its baseline": lambda side: describe_gain(side.gain) if side.gain else None,
    "GPUs per replica": lambda side: str(side.gpus) if side.gpus else None,
    "Trials": lambda side: str(side.trials),
    "GPU-minutes": lambda side: figure(side.gpu_seconds / 60),
}


def comparison_document(comparison: Comparison, conclusion: str | None = None) -> Document:
    a, b = sides = comparison.a, comparison.b

    def flag(side: Side, name: str) -> str | None:
        return None if side.config is None else describe_value(side.config.get(name, "default"))

    def table(title: str, rows: dict[str, list[str | None]]) -> list[Block]:
        marked = [
            [label, *values, Cell("differs", "warn") if len(set(values)) > 1 else ""]
            for label, values in rows.items()
            if any(values)
        ]
        return [Table([title, a.name, b.name, ""], marked)] if marked else []

    figures = [[label, *values] for label, read in _FIGURES.items() if any(values := list(map(read, sides)))]
    blocks: list[Block] = [
        Headline(conclusion or comparison.conclusion),
        *(Text(warning, "warn") for warning in comparison.warnings),
        Table(["Result", a.name, b.name], figures),
        *table(
            "Winner's flag",
            {name: [flag(side, name) for side in sides] for name in {**(a.config or {}), **(b.config or {})}},
        ),
        *table("Setup", {label: [side.setup[label] for side in sides] for label in a.setup}),
    ]
    return Document(
        title=f"{b.name} against {a.name}",
        subtitle="",
        badges=[Cell(label, "warn") for label in dict.fromkeys(a.labels + b.labels)],
        sections=[Section("Answer", blocks, is_summary=True)],
    )
