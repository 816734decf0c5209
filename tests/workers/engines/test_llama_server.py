import http.client
import json
import socket

import pytest

from fleettune.core.probe import ProbePlan
from fleettune.workers.engines import server
from fleettune.workers.gguf_build import DEMO_MODEL
from support.engines import make_study
from support.sessions import TRAFFIC

pytestmark = pytest.mark.live


def test_the_longest_request_fits_every_slot_and_the_demo_model_makes_sense(open_session):
    study = make_study("llama-server", DEMO_MODEL, config={"parallel": 1, "ctx-size": 256})
    traffic = TRAFFIC.replace(request_rate=4, prompt_tokens=251, prompt_sigma=0, output_sigma=0)
    session, _ = open_session(study, {"parallel": 2}, traffic=traffic)
    assert session.launch().kv_cache_tokens == 512
    probe, _ = session.probe(ProbePlan(load=1, stop="never"))
    assert (probe.requests, probe.failed) == (2, 0), probe

    connection = http.client.HTTPConnection("127.0.0.1", session._server.endpoint.port)
    request = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
    connection.request("POST", "/v1/completions", json.dumps(request))
    assert json.load(connection.getresponse())["choices"][0]["text"] == " Paris"


def test_a_taken_port_is_the_nodes_fault(open_session, monkeypatch):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        monkeypatch.setattr(server, "free_port", lambda: taken.getsockname()[1])
        assert open_session(make_study("llama-server", DEMO_MODEL))[0].launch().kind == "node"
