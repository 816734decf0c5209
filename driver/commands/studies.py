"""tune, resume, demo, status, list and cancel."""

import signal
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..terminal import JsonFlag, LedgerOption, NameArgument, RayOption, emit, show, show_table

if TYPE_CHECKING:
    from ...core.ledger import RunSummary
    from ...core.spec import Study
    from ..study.result import StudyResult

app = typer.Typer()


def _end_on_sigterm_as_on_ctrl_c() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _finish(results: Sequence["StudyResult"], as_json: bool) -> None:
    from ..study.display import show_results

    emit(results[0] if len(results) == 1 else results, as_json, show_results)
    if any(result.state != "done" for result in results):
        raise typer.Exit(1)


@app.command()
def tune(
    studies: Annotated[list[Path], typer.Argument(help="Study files, YAML or JSON. They run at once.")],
    skip_baseline: Annotated[
        bool, typer.Option("--skip-baseline", help="Do not measure the baseline.")
    ] = False,
    refine: Annotated[bool, typer.Option("--refine", help="Go on with local search after the stop.")] = False,
    no_harness: Annotated[bool, typer.Option("--no-harness", help="Let the LLM propose unguided.")] = False,
    ray: RayOption = None,
    ledger: LedgerOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the config that serves the most requests per GPU within the SLO."""
    from ...core.spec import Study
    from ...core.specfile import parse_spec
    from ..study.display import say_progress
    from ..tuning import check_study, tune_checked

    def with_flags(study: "Study") -> "Study":
        search = study.search.replace(
            skip_baseline=skip_baseline or study.search.skip_baseline,
            refine=refine or study.search.refine,
            harness=study.search.harness and not no_harness,
        )
        return parse_spec(study.replace(search=search).model_dump(), Study, study.name)

    _end_on_sigterm_as_on_ctrl_c()
    checked = [check_study(path, with_flags) for path in studies]
    _finish(tune_checked(checked, ray=ray, ledger=ledger, progress=say_progress), as_json)


@app.command()
def resume(
    name: NameArgument, ray: RayOption = None, ledger: LedgerOption = None, as_json: JsonFlag = False
) -> None:
    """Finish an interrupted study within its original budget."""
    from .. import tuning
    from ..study.display import say_progress

    _end_on_sigterm_as_on_ctrl_c()
    _finish([tuning.resume(name, ray=ray, ledger=ledger, progress=say_progress)], as_json)


@app.command()
def demo(
    gpu: Annotated[bool, typer.Option("--gpu", help="Run on a GPU, not on the CPU.")] = False,
    ledger: LedgerOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Tune a real llama-server with a small model, in a few minutes."""
    from ..demo import demo
    from ..study.display import say_progress
    from ..terminal import say

    _end_on_sigterm_as_on_ctrl_c()
    _finish([demo(gpu=gpu, ledger=ledger, progress=say_progress, announce=say)], as_json)


@app.command()
def status(name: NameArgument, ledger: LedgerOption = None, as_json: JsonFlag = False) -> None:
    """Show a study, running or ended."""
    from .. import results
    from ..study.display import show_results

    emit(results.status(name, ledger=ledger), as_json, show_results)


@app.command("list")
def list_runs(ledger: LedgerOption = None, as_json: JsonFlag = False) -> None:
    """List studies and bench jobs."""
    from .. import results

    emit(results.list_runs(ledger=ledger), as_json, _show_runs)


@app.command()
def cancel(name: NameArgument, ledger: LedgerOption = None, as_json: JsonFlag = False) -> None:
    """End a study or bench job. `resume` can take it up again."""
    from .. import results

    emit(results.cancel(name, ledger=ledger), as_json, lambda run: show(f"{run.name}: {run.state}"))


def _show_runs(runs: Sequence["RunSummary"]) -> None:
    if not runs:
        show("The ledger is empty. Try `fleettune demo`.")
        return
    show_table(
        ["Name", "Kind", "State", "Started", "Trials", "Best req/s per GPU"],
        [
            (
                run.name,
                run.kind,
                run.state,
                f"{datetime.fromtimestamp(run.created_at):%Y-%m-%d %H:%M}",
                run.details.get("trials"),
                _describe_best(run),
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
