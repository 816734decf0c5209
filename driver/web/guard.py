"""Who may use the server: this host's own programs and pages, or whoever has the token."""

import base64
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import ApiError

MAX_BODY_BYTES = 64 << 10
_POLICY_VIOLATION = 1008
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class Guard:
    """Covers every route and WebSocket of the app."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _RESPONSE_HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        error = None if scope["type"] == "lifespan" else self._objection(scope)
        if error is None:
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
        else:
            await error.response()(scope, receive, send_with_headers)

    def _objection(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        # Another site can point its own name at 127.0.0.1, but its pages then send that name.
        if not self._token and not is_loopback(_hostname(host)):
            return ApiError("FORBIDDEN", "Without a token the server answers only as localhost.")
        origin = headers.get("origin", f"http://{host}").lower()
        from_a_link = headers.get("sec-fetch-mode") == "navigate" and scope.get("method") == "GET"
        from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not from_a_link
        if origin not in (f"http://{host}", f"https://{host}") or from_elsewhere:
            return ApiError("FORBIDDEN", "Pages of other sites may not use this server.")
        if self._token and not secrets.compare_digest(_offered_token(headers), self._token.encode()):
            challenge = {"WWW-Authenticate": 'Basic realm="fleettune"'}
            return ApiError("UNAUTHORIZED", "Send the token as 'Authorization: Bearer TOKEN'.", challenge)
        length = headers.get("content-length", "0")
        if "transfer-encoding" in headers or not length.isdecimal() or int(length[:20]) > MAX_BODY_BYTES:
            return ApiError("TOO_LARGE", f"A body needs a Content-Length of at most {MAX_BODY_BYTES} bytes.")
        return None


def _hostname(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""


def _offered_token(headers: Headers) -> bytes:
    """Browsers cannot send a Bearer token by themselves, so the password of Basic authentication counts too."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
