"""A study in the terminal: progress as it runs, and its result."""

import shlex
from collections.abc import Sequence

from ...core.trial import Trial
from ..terminal import say, show, show_table
from . import events as ev
from .result import StudyResult
from .secrets import hide, recorded_secrets
from .state import StudyState
from .wording import (
    describe_closest,
    describe_config,
    describe_confirmed,
    describe_probe,
    describe_score,
    figure,
)


def progress_lines(state: StudyState, event: ev.Event) -> list[str]:
    match event:
        case ev.StudyQueued():
            return [f"SLO: {event.study.slo.describe()}", *event.notes]
        case ev.StudyPrepared():
            kind, version = state.queued.study.engine.kind, event.facts.version
            engine = kind if version in (None, kind) else f"{kind} {version}"
            return [
                f"Engine: {engine} on {event.facts.device.name}",
                *event.notes,
            ]
        case ev.StudyWaiting():
            return [f"Waiting: {event.reason}"]
        case ev.StudyNoted():
            return [event.note]
        case ev.StudyResumed():
            finished = sum(trial.state != "interrupted" for trial in state.trials)
            return [f"Resuming after {finished} finished trials."]
        case ev.TrialStarted():
            return [f"{event.launch}: {describe_config(event.trial.config)}. {event.trial.reason}"]
        case ev.TurnStarted():
            return [f"{event.launch}: confirmation round {event.trial.round}. {event.trial.reason}"]
        case ev.DevicesAwaited():
            return [f"  {event.launch} waits: {event.reason}"]
        case ev.EngineReady():
            return [f"  {event.launch} is up after {event.engine.launch_s:.1f} s", *event.engine.warnings]
        case ev.EngineFailed():
            failure = event.failure
            lines = [f"    {line}" for line in failure.log_lines]
            return [
                f"  {event.launch} failed in its {failure.phase} ({failure.kind}): {failure.message}",
                *lines,
            ]
        case ev.ProbeEnded():
            return [
                f"  {event.launch} at {describe_probe(event.probe)}",
                *(f"    {w}" for w in event.probe.warnings),
            ]
        case ev.LaunchEnded():
            diagnosis = f"; bottleneck {event.diagnosis.bottleneck}" if event.diagnosis else ""
            return [f"  {event.launch} scores {describe_score(state.runs[event.launch])}{diagnosis}"]
        case ev.LlmAnswered():
            return [f"The LLM failed: {event.error}" if event.error else "The LLM has answered."]
        case ev.SearchStopped():
            return [f"{event.id}: {event.reason}. {event.evidence}"]
    return []


def say_progress(name: str, state: StudyState, event: ev.Event) -> None:
    for line in hide(progress_lines(state, event), recorded_secrets(state.queued.study.engine)):
        say(f"[{name}] {line}")


def show_results(results: StudyResult | Sequence[StudyResult]) -> None:
    for result in [results] if isinstance(results, StudyResult) else results:
        show()
        _show_result(result)


def _show_result(result: StudyResult) -> None:
    engine = "SIMULATED" if result.simulated else result.engine
    show(
        f"{result.name}: {result.state} ({engine}, {figure(result.gpu_seconds / 60)} GPU-minutes)",
        "bold",
    )
    show(f"SLO: {result.study.slo.describe()}")
    if result.trials:
        show()
        show_table(
            ["Trial", "Config", result.unit, "Bottleneck", "Why it was tried"],
            [
                (
                    trial.id,
                    describe_config(trial.config),
                    describe_score(trial),
                    trial.bottleneck,
                    trial.reason,
                )
                for trial in result.trials
            ],
        )
        show()
    for trial in result.trials:
        if trial.failure:
            show(f"Trial {trial.id} failed: {trial.failure.message}")
    for line in [*result.notes, *(f"Waiting: {reason}" for reason in result.waiting_for)]:
        show(line, "dim")
    if result.stop_reason:
        show(f"Stopped ({result.stop_reason}): {result.stop_evidence}")
    if result.error:
        show(f"Error: {result.error}", "red")
    show()
    show(result.conclusion, "bold")
    if result.closest:
        show(f"Closest: {describe_closest(result.closest)}")
    if result.best:
        _show_answer(result, result.best)
    if result.state in ("interrupted", "cancelled"):
        show(f"To go on: fleettune resume {shlex.quote(result.name)}")


def _show_answer(result: StudyResult, best: Trial) -> None:
    confirmation = result.confirmation
    measured = (
        {each.trial: each for each in (confirmation.winner, confirmation.baseline) if each}
        if confirmation
        else {}
    )
    rows = []
    for trial in result.trials:
        roles = [
            role
            for role, holder in (("baseline", result.baseline), ("best", best))
            if holder and holder.id == trial.id
        ]
        again = measured.get(trial.id)
        if roles or again:
            safe = figure(again.safe_rate_per_gpu) if again and again.safe_rate_per_gpu else None
            confirmed = describe_confirmed(again) if again else "unconfirmed"
            rows.append(
                (
                    " and ".join(roles) or "challenger",
                    trial.id,
                    trial.gpus,
                    describe_score(trial),
                    confirmed,
                    safe,
                )
            )
    show()
    show_table([result.unit, "Trial", "GPUs", "In the search", "Confirmed (90% interval)", "Safe rate"], rows)
    show()
    show(f"For charts: fleettune report {shlex.quote(result.name)} --html report.html", "dim")
    show(f"Launch the winner{''.join(f' ({label})' for label in result.labels)} with:")
    show(f"  {shlex.join(best.command)}")
