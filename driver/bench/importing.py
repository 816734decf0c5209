"""Stores llama-bench output that was measured elsewhere."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from ...core.bench.log import read_placements
from ...core.bench.output import read_output
from ...core.bench.report import Report, digest
from ...core.bench.task import Outcome, Task
from ...core.bench.verdicts import make_report
from ...core.errors import InputError
from ...core.ledger import Ledger
from ...core.record import Record
from .archive import lines
from .events import outcome_event
from .index import end_run

MAX_FILE_BYTES = 64 << 20
MAX_FILES = 10_000
_RESULTS = (".json", ".jsonl", ".ndjson")
_LOGS = (".txt", ".log", ".err", ".stderr")
_OTHER_FORMAT = re.compile(r'^(?:\| *model +\||"?build_commit"?[,;\t]|INSERT INTO)', re.MULTILINE)


class Imported(Record):
    reports: list[Report]
    """All that the files hold, whether or not the ledger had them."""
    stored: int
    problems: list[str]
    """One for each file that gave nothing."""


def import_files(ledger: Ledger, paths: Iterable[str | Path], device: str | None = None) -> Imported:
    """Each file is taken for one machine, unless `device` names the one that they all come from."""
    files = _expand(paths)
    stems = Counter(file.stem for file in files if file.suffix.lower() not in _LOGS)
    results = {(file.parent, file.stem) for file in files if file.suffix.lower() in _RESULTS}
    # `run.log` and `run.stderr.txt` belong to `run.jsonl`.
    logs = {
        (file.parent, stem): file
        for file in files
        for stem in (file.stem, Path(file.stem).stem)
        if file.suffix.lower() in _LOGS and (file.parent, stem) in results
    }
    reports: dict[str, Report] = {}
    problems = []
    for file in files:
        label = device or (f"{file.parent.name}/{file.stem}" if stems[file.stem] > 1 else file.stem)
        try:
            for report in read_file(
                file, label, logs.get((file.parent, file.stem)) if file.suffix.lower() in _RESULTS else None
            ):
                reports.setdefault(report.id, report)
        except InputError as error:
            if file not in logs.values():
                problems.append(str(error))
    known = {line.id for _, line in lines(ledger)}
    if new := [report for report in reports.values() if report.id not in known]:
        _store(ledger, new)
    return Imported(reports=list(reports.values()), stored=len(new), problems=problems)


def read_file(path: Path, label: str, log: Path | None = None) -> list[Report]:
    text = _text(path)
    output = read_output(text)
    if not output.cases:
        raise InputError(f"{path}: {_why_empty(text, output.problems)}")
    placements = read_placements(_text(log) if log else text)
    reports = []
    for rows in output.cases:
        report = make_report(rows, placements.get(rows[0].model_name))
        # No UUID is saved, and machines of two kinds may well have files of one name.
        hardware = digest(rows[0].cpu_info)[:6]
        warnings = [*output.problems, *report.warnings]
        reports.append(report.replace(device_id=f"{label}@{hardware}", host=label, warnings=warnings))
    return reports


def _expand(paths: Iterable[str | Path]) -> list[Path]:
    files: dict[Path, None] = {}
    for path in (Path(given).absolute() for given in paths):
        found: Iterable[Path] = [path]
        if path.is_dir():
            found = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in _RESULTS + _LOGS)
            stems = {(file.parent, file.stem) for file in found if file.suffix.lower() in _RESULTS}
            if not stems:
                raise InputError(f"{path} holds no .json or .jsonl file.")
            found = [
                file
                for file in found
                if {(file.parent, file.stem), (file.parent, Path(file.stem).stem)} & stems
            ]
        files |= dict.fromkeys(found)
        if len(files) > MAX_FILES:
            raise InputError(f"More than {MAX_FILES:,} files. Import them in several calls.")
    return list(files)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than {MAX_FILE_BYTES >> 20} MiB. Split it between its lines.")
    return "\n".join(
        data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").split("\r")
    )


def _why_empty(text: str, problems: list[str]) -> str:
    if text.strip() == "[":
        return "cut short before its first result, as when the model fails to load. Run llama-bench -v to see why."
    if problems:
        return f"no whole result: {'; '.join(problems)}."
    if _OTHER_FORMAT.search(text):
        return "this is llama-bench's table, CSV or SQL, which lacks the samples. Run it with -o jsonl."
    if "llama_model_loader:" in text:
        return "this is llama-bench's log, with no results. Give it together with the results file of the same name."
    return f"{'no llama-bench result in it' if text.strip() else 'empty'}. Save the output of llama-bench -o jsonl."


def _store(ledger: Ledger, reports: list[Report]) -> None:
    details = {"summary": f"{len(reports)} reports imported"}
    with closing(ledger.create("bench", "import")) as writer:
        entries = [writer.append(outcome_event(_outcome(report)), "running", details) for report in reports]
        end_run(writer, entries, "done", details)


def _outcome(report: Report) -> Outcome:
    # The id keeps apart the runs that one file holds of one model.
    return Outcome(task=Task(device_id=report.device_id, model=report.id), report=report)
