"""Finds the programs that fleettune runs, and installs them from conda-forge where the host has none."""

import asyncio
import logging
import os
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from .errors import FleettuneError, InputError
from .paths import cache_dir

_CHANNEL = "conda-forge"
_COMPLETE = "fleettune-installed"

_log = logging.getLogger(__name__)


class MissingProgram(FleettuneError):
    """A program is not on this host and could not be installed."""


class _WrongSetting(MissingProgram, InputError):
    pass


@dataclass(frozen=True)
class _Package:
    name: str
    programs: tuple[str, ...]
    spec: str
    cuda_spec: str | None = None


_PACKAGES = (
    _Package("redis", ("redis-server",), "redis-server >=7"),
    _Package("valkey", ("valkey-server",), "valkey-server"),
    _Package(
        "llama.cpp",
        ("llama-server", "llama-bench", "llama-fit-params"),
        "llama.cpp >=9222 cpu*",
        cuda_spec="llama.cpp >=9222 cuda*",
    ),
)
_STAND_INS = {"redis-server": ("valkey-server",)}


def find_program(name: str, setting: str | None = None, *, gpu: bool = False) -> Path:
    """From the setting or FLEETTUNE_<NAME>, else PATH, else conda-forge. `gpu` asks for a CUDA build."""
    if found := installed_program(name, setting, gpu=gpu):
        return found
    package = _package_of(name)
    if package is None:
        raise MissingProgram(f"{name} is not on PATH. Install it, or set {_variable(name)} to its path.")
    prefix, spec = _build(package, gpu)
    try:
        _install(spec, prefix)
    except Exception as error:  # rattler's errors share no base class
        driver = " the NVIDIA driver's version," if spec == package.cuda_spec else ""
        raise MissingProgram(
            f"{name} is not on PATH, and installing '{spec}' from {_CHANNEL} failed: {str(error).strip()}\n"
            f"Check{driver} the network and the space in {prefix.parent}, "
            f"or install {name} yourself and set {_variable(name)} to its path."
        ) from error
    if found := _which(name, prefix / "bin"):
        return found
    raise MissingProgram(f"{prefix} has no {name}. Delete that folder, or set {_variable(name)} to its path.")


def installed_program(name: str, setting: str | None = None, *, gpu: bool = False) -> Path | None:
    """What `find_program` would give without installing anything."""
    if chosen := setting or os.environ.get(_variable(name)):
        return _chosen(name, chosen, "its setting" if setting else _variable(name))
    package = _package_of(name)
    # A user who names one program of a release means the others of that release too.
    for sibling in package.programs if package else ():
        chosen = os.environ.get(_variable(sibling))
        if chosen and (found := _which(name, _chosen(sibling, chosen, _variable(sibling)).resolve().parent)):
            return found
    for candidate in (name, *_STAND_INS.get(name, ())):
        # An extra such as vllm lies beside our own script, whether or not the environment is activated.
        if found := _which(candidate) or _which(candidate, Path(sysconfig.get_path("scripts"))):
            return found
    if package and ((prefix := _build(package, gpu)[0]) / _COMPLETE).exists():
        return _which(name, prefix / "bin")
    return None


def _variable(name: str) -> str:
    return f"FLEETTUNE_{name.upper().replace('-', '_')}"


def _package_of(name: str) -> _Package | None:
    return next((package for package in _PACKAGES if name in package.programs), None)


def _which(command: str, folder: Path | None = None) -> Path | None:
    found = shutil.which(str(folder / command) if folder else command)
    return Path(found).absolute() if found else None


def _chosen(name: str, chosen: str, source: str) -> Path:
    path = Path(chosen).expanduser()
    if found := _which(str(path) if chosen.startswith("~") else chosen) or _which(name, path.absolute()):
        return found
    raise _WrongSetting(
        f"{name}: '{chosen}', from {source}, is not a program that can be run. "
        f"Give the path of {name} or of its folder, or leave it out."
    )


def _build(package: _Package, gpu: bool) -> tuple[Path, str]:
    # The machine is in the name because nodes of two kinds may share a cache folder.
    folder = cache_dir() / "programs" / f"{os.uname().sysname}-{os.uname().machine}".lower()
    if gpu and package.cuda_spec:
        return folder / f"{package.name}-cuda", package.cuda_spec
    return folder / package.name, package.spec


def _install(spec: str, prefix: Path) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if (prefix / _COMPLETE).exists():
            return
        _log.warning("Installing %s from %s into %s (once).", spec, _CHANNEL, prefix)
        # Packages have their prefix written into them, so they cannot be built elsewhere and moved in.
        # The marker comes last, and a folder without it is what an interrupted install left.
        shutil.rmtree(prefix, ignore_errors=True)
        packages = asyncio.run(_solve_and_link(spec, prefix))
        (prefix / _COMPLETE).write_text("\n".join(packages) + "\n")


async def _solve_and_link(spec: str, prefix: Path) -> list[str]:
    import rattler

    downloads = cache_dir() / "conda"
    records = await rattler.solve(
        [_CHANNEL],
        [spec],
        gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env()),
    )
    # rattler checks each download against the index's digest, where the index has one.
    if unchecked := [record.file_name for record in records if not record.sha256]:
        raise MissingProgram(f"the index has no SHA-256 for {', '.join(unchecked)}")
    await rattler.install(
        records, prefix, cache_dir=downloads / "packages", execute_link_scripts=False, show_progress=False
    )
    return [f"{record.file_name} {(record.sha256 or b'').hex()}" for record in records]
