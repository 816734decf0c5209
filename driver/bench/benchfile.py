"""Reads a bench file."""

import os
from pathlib import Path

from ...core.bench.spec import Bench, BenchFile
from ...core.specfile import default_name, parse_spec, read_document


def load_bench(path: str | Path) -> BenchFile:
    """A bench file, whose relative paths start at the file."""
    document = read_document(path)
    spec = parse_spec(
        document | {"name": document.get("name") or default_name(path, "bench")}, BenchFile, str(path)
    )
    return spec.replace(bench=with_absolute_paths(spec.bench, Path(path).resolve().parent))


def with_absolute_paths(bench: Bench, folder: Path) -> Bench:
    """Nodes do not share the driver's working folder. `~` is left for each node to expand."""

    def absolute(text: str) -> str:
        return text if text.startswith("~") else os.path.normpath(folder / text)

    def if_path(text: str) -> str:
        is_file = os.path.isfile(folder / text)  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return absolute(text) if is_file or text.startswith(("./", "../")) else text

    program = bench.llama_bench
    return bench.replace(
        models=list(map(if_path, bench.models)),
        models_dir=bench.models_dir and absolute(bench.models_dir),
        llama_bench=absolute(program) if program and "/" in program else program,
    )
