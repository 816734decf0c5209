"""The arena's tables, as Markdown."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median

from .match import ABLATIONS, Match
from .opponents import OPPONENTS
from .scenarios import TOLERANCE, Scenario
from .truth import NEAR, key_of, truth_of

OURS = "fleettune"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _figure(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:,.0f}"


def _minutes(matches: Sequence[Match], cost: str = "to_near_s") -> str:
    return _figure(median(getattr(match, cost) for match in matches) / 60)


def _share(truths: Iterable[bool]) -> str:
    return f"{fmean(truths):.0%}"


def _ratio(theirs: Sequence[Match], ours: Sequence[Match], cost: str) -> str:
    """The median over runs of the same scenario and seed. Where neither arrives, they tie."""
    mine = {(match.scenario, match.seed): getattr(match, cost) for match in ours}
    pairs = [(getattr(m, cost), mine[m.scenario, m.seed]) for m in theirs if (m.scenario, m.seed) in mine]
    if not pairs:
        return ""
    ratio = median(1 if other == own else other / own for other, own in pairs)
    return "∞" if math.isinf(ratio) else f"{ratio:.1f}×"


def _tuners(by_tuner: dict[str, list[Match]], names: Iterable[str]) -> str:
    header = [
        "Tuner",
        "Runs",
        "GPU-min to 3%",
        "Against ours",
        "Trials to 3%",
        "GPU-min to stop",
        "Against ours",
    ]
    header += ["With confirmation", "Returns within 3%", "Median quality", "Worse than baseline"]
    ours = by_tuner.get(OURS, [])
    return table(
        header,
        (
            [
                name,
                len(matches),
                _minutes(matches),
                _ratio(matches, ours, "to_near_s"),
                _figure(median(match.to_near_trials for match in matches)),
                _minutes(matches, "to_stop_s"),
                _ratio(matches, ours, "to_stop_s"),
                _minutes(matches, "total_s"),
                _share(match.quality >= NEAR for match in matches),
                f"{median(match.quality for match in matches):.1%}",
                sum(match.quality < match.baseline * (1 - TOLERANCE) for match in matches),
            ]
            for name in names
            if (matches := by_tuner.get(name))
        ),
    )


def _scenarios(scenarios: Sequence[Scenario], by_tuner: dict[str, list[Match]]) -> str:
    names = [name for name in (OURS, *OPPONENTS) if name in by_tuner]
    rows = []
    for scenario in scenarios:
        truth, space = truth_of(scenario), scenario.arranged(0)[0]
        own = {name: [match for match in by_tuner[name] if match.scenario == scenario.name] for name in names}
        rows.append(
            [
                f"{scenario.traffic.kind}, {scenario.model}, {scenario.gpu}",
                f"{scenario.ttft_ms:g} / {scenario.tpot_ms:g}",
                f"{1 - truth.share(key_of(space, space.baseline)):.0%}",
                f"{fmean(truth.share(key) >= NEAR for key in truth.rates):.1%} of {len(truth.rates)}",
                *(
                    f"{_minutes(each)} ({sum(match.quality >= NEAR for match in each)})" if each else ""
                    for each in own.values()
                ),
            ]
        )
    return table(["Scenario", "TTFT / TPOT, ms", "Baseline's gap", "Configs within 3%", *names], rows)


def _checks(ours: Sequence[Match]) -> str:
    safe = [match for match in ours if match.safe_held is not None and match.safe_share]
    stops, wrong = sum(m.sequential_stops for m in ours), sum(m.wrong_stops for m in ours)
    passes = sum(match.whole_passes for match in ours)
    errors = [error for match in ours for error in match.forecast_errors]
    rows = [
        ["Returns within 5% of the optimum", _share(match.quality >= 0.95 for match in ours)],
        ["Probes that the sequential rule stopped, and that would have passed", f"{wrong} of {stops}"],
        ["The same, of all probes that would have passed", f"{wrong / max(wrong + passes, 1):.1%}"],
        ["Slowest choice, in CPU seconds", f"{max(match.slowest_choice_s for match in ours):.1f}"],
    ]
    if errors:
        rows.append(["Median error of a forecast rate", f"{median(errors):.1%}"])
    if safe:
        rows.append(["The safe rate holds on fresh traffic", f"{fmean(m.safe_held for m in safe):.1%}"])
        rows.append(["Median safe rate over true capacity", f"{median(m.safe_share for m in safe):.1%}"])
    return table(["fleettune", ""], rows)


def report(scenarios: Sequence[Scenario], matches: Iterable[Match]) -> str:
    by_tuner = defaultdict(list)
    for match in matches:
        by_tuner[match.tuner].append(match)
    parts = [
        _tuners(by_tuner, (OURS, *OPPONENTS)),
        "Median GPU-minutes to 3%, and the runs that return a config within 3%:",
        _scenarios(scenarios, by_tuner),
    ]
    if ours := by_tuner.get(OURS):
        parts.append(_checks(ours))
    if ablated := {(match.scenario, match.seed) for name in ABLATIONS for match in by_tuner.get(name, ())}:
        same = [match for match in ours or () if (match.scenario, match.seed) in ablated]
        parts.append(_tuners(by_tuner | {OURS: same}, (OURS, *ABLATIONS)))
    return "\n\n".join(parts)
