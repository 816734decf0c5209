import json
import math

import numpy as np
import pytest
from typer.testing import CliRunner

from fleettune.core.confirmation import conclude
from fleettune.core.engines.facts import Failure
from fleettune.core.errors import InputError
from fleettune.core.spec import Study
from fleettune.driver.answers.compare import compare
from fleettune.driver.answers.verify import judge_repeat, repeat_of, verify
from fleettune.driver.cli import app
from fleettune.driver.reports.api import render, report
from fleettune.driver.study.recorded import read_recorded
from fleettune.driver.tuning import tune
from support.recorded import SEQS, QueueEngine, record, true_rate
from support.studies import study_document

CAPACITIES = {1: 10, 2: 20}


@pytest.mark.parametrize("ttft_ms", [120, 350, 800, 3000, 60_000])
def test_the_true_rate_under_another_slo_lies_within_each_bracket(ledger, ttft_ms):
    record(ledger)
    rescored = report("chat", ttft_ms=ttft_ms).rescored
    assert len(rescored.trials) == 2 and len(rescored.rounds) == 6
    for bracket in rescored.trials + rescored.rounds:
        # The engine's TTFT has a ceiling of 5 s.
        truth = true_rate(CAPACITIES[bracket.trial], ttft_ms) if ttft_ms < 5000 else math.inf
        assert (bracket.at_least or 0) <= truth <= (bracket.below or math.inf)


def test_the_studys_own_slo_gives_its_own_scores_back(ledger):
    result = tune(Study.model_validate(study_document(budget={"trials": 3}, search={"confirm_rounds": 2})))
    again = report("chat", ttft_ms=500, gpu_price=1)
    assert [each.at_least for each in again.rescored.trials] == [
        trial.request_rate_per_gpu for trial in result.trials
    ]
    assert [each.at_least for each in again.rescored.rounds if each.trial == result.best.id] == (
        result.measured_again.rounds
    )
    assert again.capacity.rate_per_gpu == result.measured_again.safe_rate_per_gpu


def test_a_leader_that_only_tied_in_confirmation_does_not_win_when_scored_again(ledger):
    assert record(ledger, capacity=lambda _, seed: 13 if seed == 4 else 10).confirmation.outcome == "tie"
    rescored = report("chat", tpot_ms=30).rescored
    assert rescored.best == 1 and "does not beat the baseline" in rescored.conclusion


def test_it_says_where_the_probes_cannot_tell(ledger):
    record(ledger)
    loose = report("chat", ttft_ms=60_000).rescored
    assert [each.known for each in loose.trials] == ["at_least", "at_least"]
    assert any(each.undecided_probes for each in loose.trials), "a probe that was stopped early cannot pass"
    assert (loose.best, loose.could_be_better) == (2, [1])
    assert "cannot tell whether trial 1 would beat it" in loose.conclusion

    tight = report("chat", tpot_ms=5, target_rate=10)
    assert tight.rescored.best is None and tight.capacity is None
    assert {each.known for each in tight.rescored.trials} == {"below"}
    assert "nothing to plan with" in render(tight, "markdown")
    assert report("chat", pass_rate=0.9999).rescored.best is None, "too few requests to show so high a rate"


def test_gpus_and_cost_follow_from_the_safe_rate_and_whole_replicas(ledger):
    trace = {"request_rate": 4, "duration_s": 400, "prompt_tokens": 900, "output_tokens": 100}
    workload = {"trace": trace | {"prompt_sigma": 0, "output_sigma": 0}}
    result = record(
        ledger, [{"tensor-parallel-size": 2}], lambda config, _: 60 if config else 10, workload=workload
    )
    safe = result.measured_again.safe_rate_per_gpu
    assert 20 < safe < true_rate(60, 500) / 2

    plan = report("chat", target_rate=100, gpu_price=3).capacity
    assert (plan.basis, plan.replicas, plan.gpus, plan.cost_per_hour) == ("safe_rate", 3, 6, 18)
    assert plan.cost_per_million_tokens == pytest.approx(18 / 360)
    assert plan.cost_per_million_output_tokens == pytest.approx(18 / 36)
    assert report("chat", target_rate=4 * safe).capacity.replicas == 2
    assert report("chat", gpu_price=3).capacity.cost_per_million_tokens == pytest.approx(3 / (3.6 * safe))
    assert "Extrapolated from one replica" in render(report("chat", target_rate=100), "markdown")


def test_an_unconfirmed_plan_says_so(ledger):
    record(ledger, search={"confirm_rounds": 0})
    found = report("chat", target_rate=100)
    assert found.capacity.basis == "search_score"
    assert "replicas of 1; simulated, unconfirmed" in render(found, "markdown")


@pytest.mark.parametrize("asked", [{"ttft_ms": -1}, {"pass_rate": 95}, {"gpu_price": math.nan}, {"price": 1}])
def test_a_senseless_question_is_refused(ledger, asked):
    with pytest.raises(InputError, match=next(iter(asked))):
        report("chat", **asked)


def test_compare_gives_the_change_and_what_differs(ledger):
    record(ledger, name="old", engine={"kind": "vllm"})
    record(ledger, name="same", engine={"kind": "vllm"})
    record(ledger, [{SEQS: 160}], name="new", engine={"kind": "vllm"}, facts={"version": "0.35.0"})
    record(ledger, name="other", slo={"ttft_ms": 900}, search={"confirm_rounds": 0})
    record(ledger, name="none", slo={"ttft_ms": 50})

    better = compare("old", "new")
    assert (better.verdict, better.differences, better.like_for_like) == ("higher", ["Engine"], True)
    assert better.change.low < 0.5 < better.change.high
    assert (compare("new", "old").verdict, compare("old", "same").verdict) == ("lower", "tie")
    unlike = compare("old", "other")
    assert (unlike.verdict, unlike.change, unlike.like_for_like) == ("unconfirmed", None, False)
    assert len(unlike.warnings) == 2 and unlike.b.labels == ["simulated", "unconfirmed"]
    assert compare("old", "none").verdict == "no_score"


def repeated(ledger, name, capacity, **facts):
    recorded = read_recorded(ledger, name)
    now = record(ledger, [], capacity, facts, checked=repeat_of(recorded))
    return judge_repeat(recorded.result, now, 0.05)


@pytest.mark.parametrize(("confirmed", "least_caught"), [(True, 0.98), (False, 0.9)])
def test_verify_tells_a_regression_from_noise(ledger, confirmed, least_caught):
    result, random = record(ledger, []), np.random.default_rng(0)

    def measured(rate, with_rounds=True):
        score, *rounds = rate * random.lognormal(0, 0.04, 4)
        best = result.best.replace(request_rate_per_gpu=score)
        return result.replace(
            best=best, confirmed=with_rounds, confirmation=conclude({1: rounds}, 1, 0.05, True)
        )

    def share_regressed(rate):
        verdicts = [judge_repeat(measured(10, confirmed), measured(rate), 0.05).verdict for _ in range(150)]
        return verdicts.count("regressed") / len(verdicts)

    assert share_regressed(10) < 0.05
    assert share_regressed(7.5) > least_caught


def test_verify_repeats_the_winner_alone_on_the_same_traffic_under_any_version(ledger):
    record(ledger, engine={"kind": "vllm"}, facts={"revision": "c0ffee"})
    found = repeated(ledger, "chat", lambda config, _: 30 if config == {SEQS: 80} else 1, version="0.35.0")
    assert (found.verdict, found.run, found.comparison.differences) == ("improved", "chat-verify", ["Engine"])
    study = read_recorded(ledger, found.run).result.study
    assert (study.engine.revision, study.hardware.gpu) == ("c0ffee", "NVIDIA H100 80GB HBM3")

    crash = Failure(kind="memory", phase="launch", message="out of memory")
    assert "out of memory" in repeated(ledger, "chat", lambda *_: crash).conclusion
    assert repeated(ledger, "chat", lambda *_: 0.01).verdict == "regressed"
    lost = Failure(kind="node", phase="launch", message="NCCL error")
    assert repeated(ledger, "chat", lambda *_: lost).verdict == "unmeasured"


@pytest.mark.parametrize(("capacity", "status", "verdict"), [(20, 0, "holds"), (14, 1, "regressed")])
def test_the_verify_command_fails_on_a_regression(ledger, monkeypatch, capacity, status, verdict):
    record(ledger)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(
        "fleettune.driver.study.virtual_executor.SimulatedEngine",
        lambda space, workload, config, seed: QueueEngine(space.study, workload, capacity),
    )
    ran = CliRunner().invoke(app, ["verify", "chat", "--json"])
    assert (ran.exit_code, json.loads(ran.stdout)["verdict"]) == (status, verdict)


def test_only_a_finished_study_with_a_winner_can_be_verified(ledger):
    for result in (record(ledger, stop_at="trial-2"), record(ledger, slo={"ttft_ms": 50})):
        with pytest.raises(InputError, match="no winner to verify"):
            verify(result.name)
