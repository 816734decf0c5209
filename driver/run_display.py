"""Runs of either kind in the terminal."""

import shlex
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from .terminal import show, show_long_table

if TYPE_CHECKING:
    from ..core.ledger import RunSummary
    from .jobs.bench_status import BenchStatus
    from .jobs.records import Submitted
    from .results import RunResult


def show_runs(results: "RunResult | Sequence[RunResult]") -> None:
    from .study.display import show_results
    from .study.result import StudyResult

    for result in results if isinstance(results, Sequence) else [results]:
        if isinstance(result, StudyResult):
            show_results(result)
        else:
            _show_bench(result)


def _show_bench(result: "BenchStatus") -> None:
    from .bench.display import show_result

    show()
    if result.devices:
        show_result(result)
    else:
        show(f"{result.name}: {result.state}. No device has been chosen.")
    if result.error:
        show(f"Error: {result.error}", "red")
    if result.state in ("interrupted", "cancelled"):
        show(f"To go on: fleettune resume {shlex.quote(result.name)}")


def show_submitted(runs: Sequence["Submitted"]) -> None:
    if not runs:
        show("There is nothing to resume.")
        return
    show_long_table(["Name", "Kind", "Job"], [(run.name, run.kind, run.job_id) for run in runs])
    show(f"\nThe cluster needs this machine no more. To watch: fleettune logs -f {shlex.quote(runs[0].name)}")


def show_summaries(runs: Sequence["RunSummary"]) -> None:
    if not runs:
        show("The ledger is empty. Try `fleettune demo`.")
        return
    show_long_table(
        ["Name", "Kind", "State", "Started", "Trials", "Best req/s per GPU", "Notes"],
        [
            (
                run.name,
                run.kind,
                run.state,
                f"{datetime.fromtimestamp(run.created_at):%Y-%m-%d %H:%M}",
                run.details.get("trials"),
                _describe_best(run),
                _note(run),
            )
            for run in runs
        ],
    )


def _describe_best(run: "RunSummary") -> str | None:
    details = run.details
    if not details.get("request_rate_per_gpu"):
        return None
    labels = ["simulated"] * details["simulated"] + ["unconfirmed"] * (not details["confirmed"])
    return f"{details['request_rate_per_gpu']:.3g}" + (f" ({', '.join(labels)})" if labels else "")


def _note(run: "RunSummary") -> str:
    if run.state in ("queued", "running") and run.details.get("waiting_for"):
        return str(run.details["waiting_for"][0])
    return str(run.details.get("summary", ""))
