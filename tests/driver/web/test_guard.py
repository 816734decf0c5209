import pytest
from starlette.websockets import WebSocketDisconnect

from fleettune.core.errors import InputError
from fleettune.driver.web.server import serve

LIST = "/api/models/bench/list"
SOCKET = "ws://127.0.0.1:8642/ws/bench"
TOKEN = "correct-horse-battery"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:8642", "Origin": "http://localhost:8642", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:8642"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "other.example:8642", "Origin": "http://other.example:8642"}, 403),
        ({"Host": "["}, 403),
    ],
)
def test_only_this_hosts_programs_and_pages_are_served(api, headers, status):
    assert api.client().get(LIST, headers=headers).status_code == status


def test_another_site_cannot_cancel_a_study(api):
    writer = api.ledger.create("study", "chat")
    reply = api.client().post("/api/studies/chat/cancel", headers={"Origin": "https://other.example"})
    assert (reply.status_code, writer.cancel_requested()) == (403, False)


def test_a_token_is_needed_on_every_route_once_it_is_set(api):
    client = api.client(TOKEN)
    for path in (LIST, "/openapi.json", "/", "/metrics"):
        assert client.get(path).json()["error"]["code"] == "UNAUTHORIZED"
        assert client.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert (
            client.get(path, headers={"Authorization": f"Bearer {TOKEN}", "Host": "box"}).status_code == 200
        )
        assert client.get(path, auth=("anyone", TOKEN)).status_code == 200


@pytest.mark.parametrize(("token", "headers"), [(None, {"Origin": "https://other.example"}), (TOKEN, {})])
def test_the_websocket_is_guarded_too(api, token, headers):
    with pytest.raises(WebSocketDisconnect), api.client(token).websocket_connect(SOCKET, headers=headers):
        pass


def test_a_large_body_is_refused(api):
    assert api.client().post("/api/models/bench", json={"model_name": "m" * 100_000}).status_code == 413


def test_other_addresses_need_a_token(monkeypatch):
    monkeypatch.delenv("FLEETTUNE_API_TOKEN", raising=False)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(InputError, match="needs a token"):
        serve("0.0.0.0", 0)
