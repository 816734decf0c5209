"""A study as users see it."""

from typing import Any

from ...core.confirmation import Confirmation, Confirmed, Turn
from ...core.decisions import StopReason
from ...core.engines.facts import EngineFacts
from ...core.errors import InputError
from ...core.ledger import Entry, Ledger, RunState
from ...core.record import Record
from ...core.spec import Study
from ...core.traces.profile import Profile
from ...core.trial import Trial
from ...harness.incumbent import closest, incumbent
from .events import parse_event
from .secrets import hide, recorded_secrets
from .state import StudyState, fold
from .wording import describe_gain

_ERROR_SHOWN = 300


class StudyResult(Record):
    name: str
    state: RunState
    engine: str
    model: str
    simulated: bool
    conclusion: str
    best: Trial | None
    """The config to deploy. Its own score is the search's; `confirmation` has the figures to quote."""
    confirmed: bool
    confirmation: Confirmation | None
    baseline: Trial | None
    closest: Trial | None
    """Where nothing was feasible, or nothing beat the baseline: the trial that came nearest."""
    stop_reason: StopReason | None
    stop_id: str | None
    stop_evidence: str | None
    gpu_seconds: float
    waiting_for: list[str]
    error: str | None
    notes: list[str]
    caveats: list[str]
    """Those of the notes that limit what the figures of `best` mean."""
    trials: list[Trial]
    turns: list[Turn]
    study: Study
    profile: Profile
    facts: EngineFacts | None
    trace_hash: str

    @property
    def device_noun(self) -> str:
        return "GPU" if self.facts is None or self.facts.device.is_gpu else "device"

    @property
    def unit(self) -> str:
        return f"req/s per {self.device_noun}"

    @property
    def engine_label(self) -> str:
        version = self.facts.version if self.facts else None
        return self.engine if version in (None, self.engine) else f"{self.engine} {version}"

    @property
    def drivers(self) -> list[str]:
        grants = (run.grant for run in (*self.trials, *self.turns) if run.grant)
        return sorted({device.driver for grant in grants for device in grant.devices if device.driver})

    @property
    def labels(self) -> list[str]:
        """What must be said wherever its figures are shown."""
        return ["simulated"] * self.simulated + ["unconfirmed"] * bool(self.best and not self.confirmed)

    @property
    def measured_again(self) -> Confirmed | None:
        """The figures of `best`, if it is confirmed."""
        return self.confirmation.recommended if self.confirmation and self.confirmed else None


def read_state(ledger: Ledger, name: str) -> tuple[StudyState, RunState]:
    return read_entries(ledger, name)[:2]


def read_entries(ledger: Ledger, name: str) -> tuple[StudyState, RunState, list[Entry]]:
    summary = ledger.summary(name)
    if summary.kind != "study":
        raise InputError(f"'{name}' is a bench job, not a study. See `fleettune bench list`.")
    entries = ledger.entries(name)
    state = fold(parse_event(entry.event) for entry in entries)
    left = summary.state in ("interrupted", "cancelled")
    if left and state.ended is None:
        state.abandon_launches()
    return state, summary.state if left else state.run_state, entries


def read_result(ledger: Ledger, name: str) -> StudyResult:
    return study_result(name, *read_state(ledger, name))


def _best(state: StudyState) -> Trial | None:
    if state.ended and state.ended.state == "done":
        return next((trial for trial in state.trials if trial.id == state.ended.best), None)
    return incumbent(state.trials, state.queued.study.search.tolerance)


def _is_confirmed(confirmation: Confirmation | None) -> bool:
    return bool(confirmation and confirmation.recommended.request_rate_per_gpu)


def _runner_up(state: StudyState, best: Trial | None) -> Trial | None:
    if best is None:
        return closest(state.trials)
    if not best.is_baseline:
        return None
    others = [
        trial for trial in state.trials if trial.state == "done" and trial.id != best.id and trial.probes
    ]
    return max(
        others,
        key=lambda trial: (
            trial.request_rate_per_gpu or 0,
            max(probe.pass_rate or 0 for probe in trial.probes),
        ),
        default=None,
    )


def study_result(name: str, state: StudyState, run_state: RunState) -> StudyResult:
    study, ended, stop = state.queued.study, state.ended, state.stop
    confirmation = ended.confirmation if ended else None
    best = _best(state)
    caveats = _caveats(state, best, confirmation)
    result = StudyResult(
        name=name,
        state=run_state,
        engine=study.engine.kind,
        model=study.model,
        simulated=study.engine.kind == "simulated",
        conclusion=_conclusion(state, run_state, best, confirmation),
        best=best,
        confirmed=_is_confirmed(confirmation),
        confirmation=confirmation,
        baseline=state.baseline,
        closest=_runner_up(state, best),
        stop_reason=stop.reason if stop else None,
        stop_id=stop.id if stop else None,
        stop_evidence=stop.evidence if stop else None,
        gpu_seconds=state.gpu_seconds,
        waiting_for=_waiting_for(state),
        error=ended.error if ended else None,
        notes=[*state.notes, *(ended.notes if ended else []), *caveats],
        caveats=caveats,
        trials=state.trials,
        turns=state.turns,
        study=study,
        profile=state.queued.profile,
        facts=state.facts,
        trace_hash=state.queued.trace_hash,
    )
    return hide(result, recorded_secrets(study.engine))


def summary_details(state: StudyState) -> dict[str, Any]:
    """What `list` shows of a study without reading its events."""
    study, best = state.queued.study, _best(state)
    confirmation = state.ended.confirmation if state.ended else None
    launches, error = state.open.items(), state.ended.error if state.ended else None
    gain = confirmation.gain if confirmation and confirmation.outcome == "better" else None
    is_virtual = study.engine.kind == "simulated" and study.engine.simulated.clock == "virtual"
    confirmed_rate = confirmation.recommended.request_rate_per_gpu if confirmation else None
    return {
        "model": study.model,
        "engine": study.engine.kind,
        "simulated": study.engine.kind == "simulated",
        "device": state.facts.device.name if state.facts else None,
        "trials": len(state.trials),
        "request_rate_per_gpu": confirmed_rate.value
        if confirmed_rate
        else best and best.request_rate_per_gpu,
        "confirmed": _is_confirmed(confirmation),
        "gpu_seconds": state.gpu_seconds,
        "stop_reason": state.stop.reason if state.stop else None,
        "waiting_for": _waiting_for(state),
        "resumes": state.resumes,
        "error": hide(error, recorded_secrets(study.engine))[:_ERROR_SHOWN] if error else None,
        "gain": gain.model_dump() if gain else None,
        "budget_trials": study.budget.trials,
        "budget_gpu_minutes": study.budget.gpu_minutes,
        "holding": [] if is_virtual else _holding(state),
        "gpus_held": sum(state.runs[name].gpus for name, each in launches if each.granted_at_s is not None),
        "gpus_wanted": sum(state.runs[name].gpus for name, each in launches if each.phase == "waiting"),
    }


def _holding(state: StudyState) -> list[dict[str, Any]]:
    shown = {"uuid", "name", "index", "is_gpu", "logical"}
    return [
        {
            "purpose": name,
            "phase": launch.phase,
            "hostname": grant.hostname,
            "devices": [device.model_dump(include=shown) for device in grant.devices],
        }
        for name, launch in state.open.items()
        if (grant := state.runs[name].grant)
    ]


def _waiting_for(state: StudyState) -> list[str]:
    reasons = [
        state.waiting_for,
        *(each.waiting_for for each in state.open.values() if each.phase == "waiting"),
    ]
    return list(filter(None, reasons))


_LOWER_BOUNDS: dict[str | None, str] = {
    "ceiling": "passed at the top of the search range, so its score is the range's ceiling and not an optimum",
    "void": "outran the load generator, so its score is a lower bound",
    "outclassed": "was not searched to the tolerance, so its score is a lower bound",
    "budget": "was cut off by the budget, so its score is a lower bound",
}


def _caveats(state: StudyState, best: Trial | None, confirmation: Confirmation | None) -> list[str]:
    if best is None:
        return []
    caveats = [*best.engine.warnings] if best.engine else []
    for trial in (best, None if best.is_baseline else state.baseline):
        # A quoted figure rests on confirmation where there is one, and else on the search.
        turns = [turn for turn in state.turns if confirmation and trial and turn.parent == trial.id]
        ends: list[str | None] = [turn.search_end for turn in turns if turn.search_end != "budget"]
        if trial and trial.request_rate_per_gpu:
            limits = dict.fromkeys(end for end in ends or [trial.search_end] if end in _LOWER_BOUNDS)
            caveats += [f"Trial {trial.id} {_LOWER_BOUNDS[end]}." for end in limits]
    caveats += not_ruled_out(state.trials, state.queued.study.search.tolerance)
    if confirmation and not confirmation.held_out:
        caveats.append("Confirmation replayed the search's own window, so it says less about other traffic.")
    return caveats


def not_ruled_out(trials: list[Trial], tolerance: float) -> list[str]:
    """Challengers that were cut short for a forecast which the search's leader did not live up to."""
    leader = incumbent(trials, tolerance)
    if not (leader and (score := leader.request_rate_per_gpu)):
        return []
    return [
        f"Trial {trial.id} was not searched to the tolerance, and may beat trial {leader.id}'s {score:.3g} "
        f"req/s per GPU: it holds between {trial.request_rate_per_gpu:.3g} and {bound:.3g}."
        for trial in trials
        # Confirmation measures the baseline in full.
        if trial.search_end == "outclassed" and trial.id != leader.id and not trial.is_baseline
        if (bound := (trial.failed_rate or 0) / trial.gpus) > score * (1 + tolerance)
    ]


def _conclusion(
    state: StudyState, run_state: RunState, best: Trial | None, confirmation: Confirmation | None
) -> str:
    if run_state != "done":
        if best:
            return f"Trial {best.id} is the best so far, and unconfirmed."
        return (
            "The study failed before any config passed."
            if run_state == "failed"
            else "No config has passed so far."
        )
    if best is None:
        return _why_nothing(state.trials)
    unbeaten = "Nothing beat the baseline" if len(state.trials) > 1 else "Only the baseline was tried"
    if confirmation is None:
        return f"{unbeaten if best.is_baseline else f'Trial {best.id} won'} (unconfirmed)."
    winner = f"Trial {confirmation.winner.trial}"
    gain = describe_gain(confirmation.gain) if confirmation.gain else None
    match confirmation.outcome:
        case "better" if gain:
            return f"{winner} beats the baseline by {gain}."
        case "better":
            return f"{winner} wins: it held in every round of confirmation, and the baseline did not."
        case "tie":
            return f"{winner} ties with the baseline, at {gain}. The baseline is simpler, so it wins."
        case "worse":
            return f"{winner} led the search, but lost to the baseline when measured again, at {gain}."
        case "failed" if _is_confirmed(confirmation):
            return f"{winner} led the search, but did not hold when measured again. The baseline wins."
        case "failed":
            return f"{winner} led the search, but did not hold when measured again. It is unconfirmed."
    if best.is_baseline:
        return f"{unbeaten}."
    return f"{winner} wins. The baseline {'has no score' if state.baseline else 'was skipped'}."


def _why_nothing(trials: list[Trial]) -> str:
    ends = {trial.search_end for trial in trials if trial.state == "done"}
    if "undecided" in ends:
        return "Undecided: the loads that held had too few requests. Raise search.max_probe_s or search.high."
    if "void" in ends:
        return "Undecided: the load generator could not keep to its schedule."
    if ends == {"budget"} or not trials:
        return "Undecided: the budget ran out before any load passed."
    return (
        "Nothing is feasible: no config met the SLO at any load tried."
        if ends
        else "Every trial's engine failed."
    )
