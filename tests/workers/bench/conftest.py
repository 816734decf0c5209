import pytest

from support import llama_bench


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEETTUNE_CACHE", str(tmp_path / "cache"))
    return llama_bench.install(tmp_path / "bin")
