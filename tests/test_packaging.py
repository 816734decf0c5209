"""An editable install hides what a wheel would leave out."""

import subprocess
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
NOT_SHIPPED = "cluster/deploy/*"


def is_shipped(path):
    def package(folder):
        return ".".join(("fleettune", *folder.parts))

    if path.suffix == ".py":
        return package(path.parent) in SETUPTOOLS["packages"]
    data = SETUPTOOLS["package-data"]
    return any(
        path.relative_to(folder).match(pattern)
        and len(path.relative_to(folder).parts) == len(Path(pattern).parts)
        for folder in path.parents
        if package(folder) in SETUPTOOLS["packages"]
        for pattern in (*data["*"], *data.get(package(folder), ()))
    )


def test_a_wheel_holds_every_source_file():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folders = SETUPTOOLS["package-dir"].values()
    files = subprocess.check_output(["git", "ls-files", *folders], cwd=ROOT, text=True).splitlines()
    assert "cluster/ledger/ledger.lua" in files
    assert [name for name in files if not fnmatch(name, NOT_SHIPPED) and not is_shipped(Path(name))] == []
