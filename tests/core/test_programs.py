import hashlib
import io
import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleettune.core import programs
from fleettune.core.errors import InputError
from fleettune.core.programs import MissingProgram, find_program, installed_program

LLAMA = ("llama-server", "llama-bench", "llama-fit-params")


@pytest.fixture(autouse=True)
def bare_host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("FLEETTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "_CHANNEL", (tmp_path / "channel").as_uri())
    for name in (*LLAMA, "redis-server", "valkey-server"):
        monkeypatch.delenv(programs._variable(name), raising=False)


def program(path):
    path.parent.mkdir(exist_ok=True)
    path.touch(0o755)
    return path


@pytest.fixture
def channel(tmp_path):
    """A conda channel on disk, whose llama programs hold the name of their build."""
    folder, index = tmp_path / "channel" / "noarch", {}
    folder.mkdir(parents=True)
    for build in ("cpu_0", "cuda129_0"):
        record = {
            "name": "llama.cpp",
            "version": "9300",
            "build": build,
            "build_number": 0,
            "subdir": "noarch",
        }
        paths = [{"_path": f"bin/{name}", "path_type": "hardlink"} for name in LLAMA]
        files = {f"bin/{name}": build for name in LLAMA}
        files["info/index.json"] = json.dumps(record)
        files["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1})
        package = folder / f"llama.cpp-9300-{build}.tar.bz2"
        with tarfile.open(package, "w:bz2") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mode = len(text), 0o755
                archive.addfile(member, io.BytesIO(text.encode()))
        index[package.name] = record | {"sha256": hashlib.sha256(package.read_bytes()).hexdigest()}
    (folder / "repodata.json").write_text(json.dumps({"packages": index}))
    return folder


def test_the_setting_comes_first_then_the_variable_then_path(tmp_path, monkeypatch):
    on_path, chosen, given = (program(tmp_path / each / "llama-server") for each in ("path", "env", "own"))
    assert find_program("llama-server") == find_program("llama-server", "llama-server") == on_path
    monkeypatch.setenv("FLEETTUNE_LLAMA_SERVER", str(chosen))
    assert find_program("llama-server") == chosen
    assert (
        find_program("llama-server", str(given)) == find_program("llama-server", str(given.parent)) == given
    )


def test_naming_one_llama_program_chooses_its_release_for_the_others(tmp_path, monkeypatch):
    program(tmp_path / "path" / "llama-fit-params")
    monkeypatch.setenv("FLEETTUNE_LLAMA_BENCH", str(program(tmp_path / "build" / "llama-bench")))
    beside = program(tmp_path / "build" / "llama-fit-params")
    assert find_program("llama-fit-params") == beside


def test_valkey_serves_for_redis(tmp_path):
    valkey = program(tmp_path / "path" / "valkey-server")
    assert find_program("redis-server") == valkey


def test_a_wrong_setting_or_an_unknown_program_says_what_to_do(tmp_path):
    with pytest.raises(InputError, match="not a program that can be run"):
        find_program("llama-server", str(tmp_path / "absent"))
    with pytest.raises(MissingProgram, match="FLEETTUNE_MY_ENGINE"):
        find_program("my-engine")


@pytest.mark.live
def test_installs_at_once_share_one_release_and_then_need_no_channel(channel, caplog):
    assert installed_program("llama-bench") is None
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(find_program, LLAMA))
    assert [path.read_text() for path in found] == ["cpu_0"] * 3
    assert caplog.text.count("Installing") == 1
    assert find_program("llama-server", gpu=True).read_text() == "cuda129_0"
    channel.parent.rename(channel.parent.with_name("gone"))
    assert [find_program(name) for name in LLAMA] == found


@pytest.mark.live
def test_an_interrupted_install_is_done_again(channel):
    path = find_program("llama-server")
    (path.parents[1] / programs._COMPLETE).unlink()
    path.unlink()
    path.touch(0o755)
    assert find_program("llama-server").read_text() == "cpu_0"


@pytest.mark.live
@pytest.mark.parametrize("digest", ["0" * 64, None])
def test_a_package_that_cannot_be_verified_is_refused(channel, digest):
    index = json.loads((channel / "repodata.json").read_text())
    for record in index["packages"].values():
        record["sha256"] = digest
    (channel / "repodata.json").write_text(json.dumps(index))
    with pytest.raises(MissingProgram, match=r"hash mismatch|no SHA-256"):
        find_program("llama-server")
    assert installed_program("llama-server") is None
