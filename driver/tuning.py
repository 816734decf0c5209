"""Running and resuming studies, several at once, on one ledger and one fleet."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..cluster.ledger.connect import open_ledger
from ..core.errors import FleettuneError, InputError
from ..core.ledger import Ledger
from ..core.spec import Study
from ..core.specfile import load_study, with_absolute_paths
from ..core.traces.workload import load_workload
from ..workers.inventory import MAX_LOGICAL_GPUS
from .fleet import open_fleet
from .study import events as ev
from .study.inputs import CheckedStudy, is_virtual
from .study.job import StudyJob
from .study.result import StudyResult, read_result
from .study.state import StudyState

if TYPE_CHECKING:
    from .fleet import Fleet

Progress = Callable[[str, StudyState, ev.Event], None]
"""Called with a study's name after each of its events."""

DEFAULT_LOGICAL_GPUS = 8
INTERRUPT_GRACE_S = 60


def check_study(
    study: Study | str | Path, adjust: Callable[[Study], Study] = lambda study: study
) -> CheckedStudy:
    source = None if isinstance(study, Study) else Path(study).absolute()
    spec = adjust(with_absolute_paths(study, Path.cwd()) if isinstance(study, Study) else load_study(study))
    try:
        return CheckedStudy(spec, load_workload(spec.workload, spec.model), source)
    except InputError as error:
        raise InputError(f"{study}: workload: {error}" if source else str(error)) from None


def tune(
    study: Study | str | Path,
    *,
    ray: str | None = None,
    ledger: str | None = None,
    progress: Progress | None = None,
) -> StudyResult:
    """Runs a study, or the study in a file, to its end. `ray` and `ledger` replace the embedded ones."""
    return tune_checked([check_study(study)], ray=ray, ledger=ledger, progress=progress)[0]


def tune_many(
    studies: Sequence[Study | str | Path],
    *,
    ray: str | None = None,
    ledger: str | None = None,
    progress: Progress | None = None,
) -> list[StudyResult]:
    """Runs studies at once. One that fails does not stop the others: see each result's state."""
    return tune_checked([check_study(study) for study in studies], ray=ray, ledger=ledger, progress=progress)


def tune_checked(
    studies: Sequence[CheckedStudy], *, ray: str | None, ledger: str | None, progress: Progress | None
) -> list[StudyResult]:
    with open_ledger(ledger) as store:
        return run_jobs(store, [StudyJob.new(store, checked) for checked in studies], ray, progress)


def resume(
    name: str, *, ray: str | None = None, ledger: str | None = None, progress: Progress | None = None
) -> StudyResult:
    """Finishes a study's original budget. A study that is done is returned as it is."""
    with open_ledger(ledger) as store:
        if store.summary(name).state == "done":
            return read_result(store, name)
        return run_jobs(store, [StudyJob.reopened(store, name)], ray, progress)[0]


def run_jobs(
    store: Ledger, jobs: Sequence[StudyJob], ray: str | None, progress: Progress | None
) -> list[StudyResult]:
    """Ctrl-C ends the engines and leaves the studies `interrupted`. A lone study's error is raised."""
    interrupt = threading.Event()
    errors: dict[str, Exception] = {}

    def run(job: StudyJob, fleet: Callable[[], Fleet], finished: threading.Event) -> None:
        name = job.writer.name
        try:
            if progress:
                progress(name, job.state, job.state.queued)
            job.run(store, fleet, interrupt.is_set, partial(progress, name) if progress else None)
        except Exception as error:
            errors[name] = error
        finally:
            finished.set()

    finished = [threading.Event() for _ in jobs]
    with contextlib.ExitStack() as stack:
        for job in jobs:
            stack.callback(job.writer.close)
        fleet = stack.enter_context(_fleet_for([job.study for job in jobs], ray))
        try:
            for job, done in zip(jobs, finished, strict=True):
                threading.Thread(target=run, args=(job, fleet, done), daemon=True).start()
            for done in finished:
                done.wait()
        except KeyboardInterrupt:
            interrupt.set()
            deadline = time.monotonic() + INTERRUPT_GRACE_S
            for done in finished:
                done.wait(max(0, deadline - time.monotonic()))
    if len(jobs) == 1 and errors and not interrupt.is_set():
        raise _naming_source(errors.popitem()[1], jobs[0])
    results = [read_result(store, job.writer.name) for job in jobs]
    return [
        result.replace(error=str(errors[result.name]))
        if result.name in errors and not interrupt.is_set()
        else result
        for result in results
    ]


def _naming_source(error: Exception, job: StudyJob) -> Exception:
    source = job.state.queued.source
    return (
        InputError(f"{source}: {error}")
        if source and isinstance(error, InputError) and not job.resuming
        else error
    )


def _logical_gpus(studies: Sequence[Study]) -> str | None:
    """What an embedded Ray needs in order to run simulated engines."""
    if os.environ.get("FLEETTUNE_LOGICAL_GPUS") or any(each.engine.kind != "simulated" for each in studies):
        return None
    counts: Counter[str] = Counter()
    for study in studies:
        limit = study.hardware.trial_limit
        counts |= {
            study.hardware.gpu or "H100": limit * study.search.parallel if limit else DEFAULT_LOGICAL_GPUS
        }
    return ",".join(f"{gpu}:{min(count, MAX_LOGICAL_GPUS // len(counts))}" for gpu, count in counts.items())


@contextlib.contextmanager
def _fleet_for(studies: Sequence[Study], ray: str | None) -> Iterator[Callable[[], Fleet]]:
    """Ray is started only where a study needs it. If it cannot be, that is each such study's error."""
    on_ray = [study for study in studies if not is_virtual(study)]
    with contextlib.ExitStack() as stack:
        opened: Fleet | FleettuneError = FleettuneError("No study asked for a cluster.")
        try:
            if on_ray:
                opened = stack.enter_context(
                    open_fleet(ray, logical_gpus=None if ray else _logical_gpus(on_ray))
                )
        except FleettuneError as error:
            opened = error

        def fleet() -> Fleet:
            if isinstance(opened, FleettuneError):
                raise opened
            return opened

        yield fleet
