import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from fleettune.core.bench.spec import Bench
from fleettune.core.errors import InputError
from fleettune.core.gguf_header import read_header
from fleettune.workers.bench import hub as hub_models
from fleettune.workers.bench.models import find_model, models_in
from fleettune.workers.bench.prepare import prepare_node
from support.bench_reports import l4
from support.gguf_files import write_gguf

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback hub with one repository. Its `downloads` are the files that were asked for whole."""
    folder = tmp_path / "repository"
    write_gguf(folder / "m-Q8_0.gguf")
    write_gguf(folder / "F16" / "m-F16.gguf", split_every=2)
    files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.gguf")}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            if "/owner/repo" not in path:
                return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            if "/tree/" in path:
                tree = [
                    {"type": "file", "path": n, "size": len(d), "oid": "0" * 40} for n, d in files.items()
                ]
                return self.reply(200, json.dumps(tree).encode())
            if path.startswith("/api/"):
                info = {
                    "id": "owner/repo",
                    "sha": COMMIT,
                    "siblings": [{"rfilename": name} for name in files],
                }
                return self.reply(200, json.dumps(info).encode())
            data = files[name := path.partition(f"/{COMMIT}/")[2]]
            if wanted := self.headers["Range"]:
                part = data[: int(wanted.partition("-")[2]) + 1]
                return self.reply(206, part, {"Content-Range": f"bytes 0-{len(part) - 1}/{len(data)}"})
            server.downloads += [name] * (self.command == "GET")
            return self.reply(200, data, {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": COMMIT})

        do_HEAD = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads, server.folder = [], folder
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setenv("FLEETTUNE_MODELS", str(tmp_path / "none"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["owner/repo:q8_0", "owner/repo/m-Q8_0.gguf", "owner/repo:F16"])
def test_a_hub_header_is_read_without_a_download(hub, monkeypatch, name):
    monkeypatch.setattr(hub_models, "_FIRST_READ_BYTES", 1000)
    assert find_model(name, None).header().tensors == read_header(hub.folder / "m-Q8_0.gguf").tensors
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("name", "message"), [("owner/repo", "m-Q8_0.gguf"), ("nobody/x", "hub does not have it")]
)
def test_a_hub_name_that_is_not_one_model(hub, name, message):
    with pytest.raises(InputError, match=message):
        find_model(name, None)


@pytest.mark.live
def test_over_is_refused_before_the_download_and_a_fit_fetches_every_part(hub, program):
    bench = Bench(models=["owner/repo:F16"], llama_bench=str(program))
    (refusal,) = prepare_node(bench, [l4(memory_gib=0.1)]).tasks.values()
    assert (refusal.code, hub.downloads) == ("OVER", [])
    refusal, ready = prepare_node(bench, [l4(0, memory_gib=0.1), l4(1)]).tasks.values()
    assert (refusal.code, ready.model.name, len(hub.downloads)) == ("OVER", "m-F16-00001-of-00002.gguf", 2)


def test_names_in_the_models_folder(tmp_path):
    first = write_gguf(tmp_path / "a" / "Big.gguf", split_every=2)
    for name in ("a/same.gguf", "b/same.gguf", "mmproj-x.gguf"):
        write_gguf(tmp_path / name)
    assert list(models_in(tmp_path)) == ["a/Big-00001-of-00002.gguf", "a/same.gguf", "b/same.gguf"]
    for name in ("big", "Big.gguf", "Big-00002-of-00002.gguf", "a/Big-00001-of-00002.gguf"):
        assert find_model(name, str(tmp_path)).path == first
    for name, message in (("same", "could be any of"), ("a/sane.gguf", "Did you mean 'a/same.gguf'")):
        with pytest.raises(InputError, match=message):
            find_model(name, str(tmp_path))
