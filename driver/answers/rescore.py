"""A study's stored requests, judged again under another SLO. Nothing is predicted."""

from typing import Literal

from ...core.confirmation import conclude
from ...core.outcomes import Outcomes, Playback, Status
from ...core.probe import Probe, Verdict
from ...core.record import Record
from ...core.slo import Slo
from ...core.spec import Study
from ...core.trial import Trial
from ...core.verdict import judge
from ...harness.incumbent import incumbent
from ...workers.load.client_fault import client_fault
from ..study.evidence import Evidence
from ..study.wording import figure

_NAMED = 8


class Bracket(Record):
    """Where a launch's highest feasible rate lies, in requests per second per GPU."""

    trial: int
    round: int | None = None
    at_least: float | None
    below: float | None
    known: Literal["resolved", "between", "at_least", "below", "unknown"]
    """`resolved` is to the search's tolerance."""
    undecided_probes: int
    """Those that were stopped early, have too few requests, or that the client may have spoilt."""


class Rescored(Record):
    slo: Slo
    conclusion: str
    best: int | None
    """The trial that is known to hold the highest rate, unless the baseline matched it in confirmation."""
    could_be_better: list[int]
    """Trials whose probes do not rule out a higher rate than that."""
    trials: list[Bracket]
    rounds: list[Bracket]
    """Of confirmation."""


def rescore(evidence: Evidence, slo: Slo) -> Rescored:
    result = evidence.result
    study = result.study.replace(slo=slo)
    done = [trial for trial in result.trials if trial.state == "done"]
    brackets = {trial.id: _bracket(evidence, study, trial, trial.id) for trial in done}
    scored = [trial.replace(request_rate_per_gpu=brackets[trial.id].at_least) for trial in done]
    best = incumbent(scored, study.search.tolerance)
    leader = brackets[best.id] if best else None
    # A race is lost one tolerance above the leader's load, and a sample's rate is a little off its load.
    to_beat = (leader.at_least or 0) * (1 + 1.5 * study.search.tolerance) if leader else 0
    rivals = [
        each.trial
        for each in brackets.values()
        if each is not leader and (each.below or float("inf")) > to_beat
    ]
    rounds = [
        _bracket(evidence, study, turn, trial.id).replace(round=turn.round)
        for trial in done
        for turn in evidence.turns(trial)
    ]
    conclusion = _conclusion(leader, rivals, result.unit)
    chosen = _after_confirmation(best.id, rounds, study) if best else None
    if best and chosen != best.id:
        conclusion += f" In confirmation it does not beat the baseline, trial {chosen}, which wins."
    return Rescored(
        slo=slo,
        conclusion=conclusion,
        best=chosen,
        could_be_better=rivals,
        trials=list(brackets.values()),
        rounds=rounds,
    )


def _after_confirmation(leader: int, rounds: list[Bracket], study: Study) -> int:
    """Where every round still has a score, they decide between leader and baseline as they did in the study."""
    rates: dict[int, list[float | None]] = {}
    for each in rounds:
        rates.setdefault(each.trial, []).append(each.at_least)
    count = min(map(len, rates.values()), default=0)
    if leader not in rates or count < 2 or any(each.known != "resolved" for each in rounds):
        return leader
    paired = {trial: scores[:count] for trial, scores in rates.items()}
    # The baseline is the earlier trial.
    return (
        conclude(paired, max(paired), study.search.tolerance, False).recommended.trial
        if leader == max(paired)
        else leader
    )


def _verdict(study: Study, probe: Probe, outcomes: Outcomes | None) -> Verdict:
    if outcomes is None or probe.verdict == "void":
        return "void"
    plan = probe.plan.replace(min_requests=max(probe.plan.min_requests, study.min_requests))
    playback = Playback(
        outcomes,
        stopped_at_s=probe.duration_s if probe.cut_short else None,
        # When the client paused in its reading is not stored, so only its late sends count.
        client_fault=client_fault(outcomes, plan, study.slo, []),
        stalled=probe.verdict == "infeasible" and bool((outcomes.status == Status.TIMEOUT).any()),
    )
    again = judge(plan, study.slo, playback, duration_s=probe.duration_s, trace_hash=probe.trace_hash)
    # A queue that was growing when its probe was stopped may have been a burst that would clear.
    if probe.cut_short and again.reason != probe.reason and "backlog" in again.reason:
        return "undecided"
    return again.verdict


def _bracket(evidence: Evidence, study: Study, run: Trial, trial_id: int) -> Bracket:
    probes = evidence.probes(run) if run.state == "done" else []
    judged = [(probe, _verdict(study, probe, outcomes)) for probe, outcomes in probes]
    failed = min((p for p, verdict in judged if verdict == "infeasible"), key=_load, default=None)
    # A pass above a failure was luck.
    held = [
        p for p, verdict in judged if verdict == "feasible" and not (failed and _load(p) >= _load(failed))
    ]
    passed = max(held, key=_load, default=None)
    close = passed and failed and _load(failed) <= _load(passed) * (1 + study.search.tolerance) * (1 + 1e-9)
    bounded: Literal["resolved", "between"] = "resolved" if close else "between"
    return Bracket(
        trial=trial_id,
        at_least=passed.request_rate / run.gpus if passed else None,
        below=failed.request_rate / run.gpus if failed else None,
        known=(bounded if failed else "at_least") if passed else ("below" if failed else "unknown"),
        undecided_probes=sum(verdict in ("undecided", "void") for _, verdict in judged),
    )


def _load(probe: Probe) -> float:
    return probe.plan.load


def describe_bracket(bracket: Bracket) -> str:
    low, high = figure(bracket.at_least or 0), figure(bracket.below or 0)
    return {
        "resolved": low,
        "between": f"between {low} and {high}",
        "at_least": f"at least {low}",
        "below": f"below {high}",
        "unknown": "unknown",
    }[bracket.known]


def _conclusion(leader: Bracket | None, rivals: list[int], unit: str) -> str:
    if leader is None:
        return "No stored probe passes under this SLO. The probes cannot tell whether any config would."
    claim = f"Trial {leader.trial} leads those tried, and holds {describe_bracket(leader)} {unit}."
    if not rivals:
        return claim
    more = f" and {len(rivals) - _NAMED} more" if len(rivals) > _NAMED else ""
    named = ", ".join(map(str, rivals[:_NAMED]))
    return (
        f"{claim} The probes cannot tell whether trial{'s' * (len(rivals) > 1)} {named}{more} would beat it."
    )
