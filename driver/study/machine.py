"""The state machine: from a study's state to its next order. It does no I/O and reads no clock."""

import math
import statistics
from dataclasses import replace

from ...core.confirmation import Confirmation, Turn, conclude
from ...core.decisions import AskLlm, Stop, Wait
from ...core.trial import Proposal, SearchEnd, Trial, TrialState
from ...harness.decide import baseline_proposal
from ...harness.diagnosis import diagnose
from ...harness.incumbent import incumbent
from ...harness.situation import Situation
from . import budget
from . import events as ev
from .rate_search import next_load
from .setup import Setup, latency_s
from .state import StudyState, ended_run

NODE_FAILURES_IN_A_ROW = 6
EXTRA_ROUNDS = 4
SAFETY_MARGIN = 0.12
"""A safe rate that is further below the mean than this is worth the extra rounds."""
WIDE_BRACKET = 1.03


def next_order(setup: Setup, state: StudyState) -> ev.Event | None:
    """None means that it waits for the executor."""
    for name, launch in state.open.items():
        if launch.phase == "idle":
            return _probe_or_end(setup, state, name)
        if launch.phase != "releasing" and budget.gpu_seconds_left(setup, state) <= 0:
            return _end_launch(setup, state, name, "done", "budget")
    if fault := _persistent_node_fault(setup, state):
        return None if state.open else ev.StudyEnded(state="interrupted", error=fault)
    if state.stop is None:
        return _search(setup, state)
    return None if state.open else _confirm(setup, state)


def leader(setup: Setup, state: StudyState) -> Trial | None:
    return incumbent(state.trials, setup.study.search.tolerance)


def _gpu_seconds_for_trials(setup: Setup, state: StudyState, contender: Trial | None = None) -> float:
    left = budget.gpu_seconds_left(setup, state)
    if math.isinf(left):
        return left
    # A contender that has passed may become the winner, and cost more to confirm.
    likely_winners = [leader(setup, state), *([contender] if contender and contender.passed_rate else [])]
    return left - max(budget.reserved_gpu_seconds(setup, state.trials, trial) for trial in likely_winners)


def _probe_or_end(setup: Setup, state: StudyState, launch: str) -> ev.Event:
    run = state.runs[launch]
    if run.failure:
        return _end_launch(setup, state, launch, "interrupted" if run.failure.kind == "node" else "failed")
    load = next_load(replace(setup.load_range(run), rival=_rival_load(setup, state, run)), run.probes)
    if isinstance(load, str):
        return _end_launch(setup, state, launch, "done", load)
    if setup.study.budget.gpu_minutes:
        # With no score yet there is nothing to confirm, so the reserve is no reason to stop.
        reserving = not isinstance(run, Turn) and leader(setup, state)
        left = (
            _gpu_seconds_for_trials(setup, state, run) if reserving else budget.gpu_seconds_left(setup, state)
        )
        if run.gpus * budget.probe_s(setup, run, load) > left:
            return _end_launch(setup, state, launch, "done", "budget")
    return ev.ProbeStarted(
        launch=launch, plan=setup.plan(run, load, state.queued.salt + state.probes_started)
    )


def _rival_load(setup: Setup, state: StudyState, run: Trial) -> float | None:
    """The load on this trial's GPUs that the next trial is likely to match, if this one ended now."""
    search = setup.study.search
    # Only confirmation would give it an exact figure, should it win after all.
    if not (run.forecast and run.passed_rate and search.confirm_rounds):
        return None
    if (run.failed_rate or math.inf) < run.passed_rate * max(WIDE_BRACKET, (1 + search.tolerance) ** 1.5):
        return None
    if setup.study.budget.gpu_minutes and not budget.reserved_gpu_seconds(setup, state.trials, run):
        return None
    ended = ended_run(run, ev.LaunchEnded(launch="", state="done", search_end="outclassed"))
    situation = _situation(setup, state, _gpu_seconds_for_trials(setup, state, run))
    trials = [ended if trial.id == run.id else trial for trial in situation.trials]
    following = setup.strategy(replace(situation, trials=trials))
    if not (isinstance(following, Proposal) and (forecast := following.forecast)):
        return None
    return (
        forecast.likely_rate * run.gpus / setup.space.gpus(following.config) / setup.workload.rate_at_load_one
    )


def _situation(setup: Setup, state: StudyState, gpu_seconds_left: float) -> Situation:
    return Situation(
        study=setup.study,
        space=setup.space,
        workload=setup.workload,
        trials=[trial for trial in state.trials if trial.state != "interrupted"],
        exchanges=[each for each in state.exchanges if each.for_trial == len(state.trials) + 1],
        gpu_seconds_left=None if math.isinf(gpu_seconds_left) else gpu_seconds_left,
        precedents=state.precedents,
    )


def _end_launch(
    setup: Setup, state: StudyState, launch: str, outcome: TrialState, search_end: SearchEnd | None = None
) -> ev.LaunchEnded:
    ended = ev.LaunchEnded(launch=launch, state=outcome, search_end=search_end)
    run = ended_run(state.runs[launch], ended)
    if isinstance(run, Turn) or outcome == "interrupted":
        return ended
    return ended.replace(diagnosis=diagnose(setup.study, setup.space, setup.workload.profile, run))


def _persistent_node_fault(setup: Setup, state: StudyState) -> str | None:
    # One lost node ends every parallel trial at once.
    limit = NODE_FAILURES_IN_A_ROW + setup.study.search.parallel - 1
    ended = [run for run in state.runs.values() if run.state != "running"]
    recent = ended[max(state.ended_before_resume, len(ended) - limit) :]
    faults = [run.failure.message for run in recent if run.failure and run.failure.kind == "node"]
    if len(faults) < limit:
        return None
    return f"{len(faults)} launches in a row failed through no fault of their config. The last: {faults[-1]}"


def _search(setup: Setup, state: StudyState) -> ev.Event | None:
    study = setup.study
    # A proposal that queued for devices would be stale by the time that it got them.
    queueing = any(launch.phase == "waiting" for launch in state.open.values())
    if state.question or queueing or len(state.open) >= study.search.parallel:
        return None
    trials = [trial for trial in state.trials if trial.state != "interrupted"]
    if not trials and not state.trials and not study.search.skip_baseline:
        return _start_trial(setup, state, baseline_proposal(_situation(setup, state, math.inf)))
    left = (
        _gpu_seconds_for_trials(setup, state)
        if leader(setup, state)
        else budget.gpu_seconds_left(setup, state)
    )
    if left <= 0 or any(trial.search_end == "budget" for trial in trials):
        spent = f"{state.gpu_seconds / 60:.3g} of {study.budget.gpu_minutes:g} GPU-minutes are spent"
        return _stop(
            state, Stop(reason="gpu_budget", evidence=f"{spent}; the rest pays for no further probe.")
        )
    tried = {trial.signature for trial in trials}
    if again := next((trial for trial in state.trials if trial.signature not in tried), None):
        return _start_trial(setup, state, again)
    decision = setup.strategy(_situation(setup, state, left))
    match decision:
        case Proposal():
            return _start_trial(setup, state, decision)
        case AskLlm():
            return ev.LlmAsked(question=decision)
        case Stop():
            return _stop(state, decision)
        case Wait():
            return None


def _stop(state: StudyState, stop: Stop) -> ev.SearchStopped | None:
    if state.open:
        return None
    iteration = sum(trial.state != "interrupted" for trial in state.trials) + 1
    return ev.SearchStopped(id=f"harness-stop-{iteration:04}", reason=stop.reason, evidence=stop.evidence)


def _start_trial(setup: Setup, state: StudyState, proposal: Proposal) -> ev.TrialStarted:
    space, number = setup.space, len(state.trials) + 1
    gpus = space.gpus(proposal.config)
    best = leader(setup, state)
    to_beat = None
    if best and proposal.race:
        # In nominal rates, since a sample's own rate is a little off its load.
        best_load = max(probe.plan.load for probe in best.probes if probe.feasible)
        per_gpu = best_load * setup.workload.rate_at_load_one / best.gpus
        to_beat = per_gpu * gpus * (1 + setup.study.search.tolerance)
    trial = Trial(
        **proposal.model_dump(include=set(Proposal.model_fields)),
        id=number,
        signature=space.signature(proposal.config),
        gpus=gpus,
        command=space.command(proposal.config),
        is_baseline=proposal.proposer == "baseline",
        rate_to_beat=to_beat,
        expected_latency_s=latency_s(best) if best else 0,
    )
    return ev.TrialStarted(launch=f"trial-{number}", trial=trial)


def _confirm(setup: Setup, state: StudyState) -> ev.Event:
    search = setup.study.search
    winner, baseline = leader(setup, state), state.baseline
    if winner is None or not search.confirm_rounds:
        return ev.StudyEnded(state="done", best=winner.id if winner else None)
    configs = [winner]
    if baseline and baseline.request_rate_per_gpu and baseline.id != winner.id:
        configs.append(baseline)

    turns = {(turn.round, turn.parent): turn for turn in state.turns if turn.state != "interrupted"}
    measured = {key for key, turn in turns.items() if turn.search_end != "budget"}
    rounds = 0
    while all((rounds + 1, trial.id) in measured for trial in configs):
        rounds += 1
    rates = {
        trial.id: [turns[number + 1, trial.id].request_rate_per_gpu for number in range(rounds)]
        for trial in configs
    }
    searched = {trial.id: trial.request_rate_per_gpu for trial in configs if trial.search_end == "resolved"}
    held_out = state.queued.held_out
    confirmation = conclude(rates, winner.id, search.tolerance, held_out, searched) if rounds > 1 else None

    # The order alternates, so that drift favours neither.
    due = [trial for trial in configs[:: -1 if rounds % 2 else 1] if (rounds + 1, trial.id) not in turns]
    wanted = rounds < search.confirm_rounds + (EXTRA_ROUNDS if _unsure(setup, confirmation) else 0)
    if wanted and due and len(measured) == len(turns) and _affordable(setup, state, configs, rounds, due):
        return _start_turn(state, due[0], rounds + 1, rates[due[0].id])
    if confirmation is None:
        return ev.StudyEnded(
            state="done", best=winner.id, notes=["The budget left too little for confirmation."]
        )
    return ev.StudyEnded(state="done", best=confirmation.recommended.trial, confirmation=confirmation)


def _unsure(setup: Setup, confirmation: Confirmation | None) -> bool:
    """Whether few rounds are all that hands a large gain to the baseline, or that keeps the safe rate low."""
    if confirmation is None:
        return False
    tolerance, chosen, gain = setup.study.search.tolerance, confirmation.recommended, confirmation.gain
    if confirmation.outcome == "tie" and gain and gain.value > 2 * tolerance:
        return True
    rate, safe = chosen.request_rate_per_gpu, chosen.safe_rate_per_gpu
    return bool(rate and safe and safe / rate.value < 1 - max(SAFETY_MARGIN, 3 * tolerance))


def _affordable(setup: Setup, state: StudyState, configs: list[Trial], rounds: int, due: list[Trial]) -> bool:
    left = budget.gpu_seconds_left(setup, state)
    if math.isinf(left) or len(due) < len(configs):
        return left > 0
    # The estimate is of whole probes, and about half stop early.
    return left >= 0.75 * max(2 - rounds, 1) * budget.round_gpu_seconds(setup, state.trials, configs)


def _start_turn(
    state: StudyState, trial: Trial, round_number: int, earlier: list[float | None]
) -> ev.TurnStarted:
    number = len(state.turns) + 1
    scores = [score for score in (trial.likely_score, *earlier) if score]
    turn = Turn(
        **trial.model_dump(include={"config", "signature", "gpus", "command", "is_baseline"}),
        id=number,
        round=round_number,
        parent=trial.id,
        proposer="confirmation",
        reason=f"Trial {trial.id} again, on reserved traffic.",
        expected_latency_s=latency_s(trial),
        expected_rate=statistics.geometric_mean(scores) * trial.gpus,
    )
    return ev.TurnStarted(launch=f"turn-{number}", trial=turn)
