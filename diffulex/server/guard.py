"""What every request passes through: the key or the origin, the body's limits, and a watch on the client."""

import asyncio
import hmac
import ipaddress
import logging
import re
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from diffulex.contract.errors import UsageError
from diffulex.server.errors import REJECTIONS, HttpError, invalid, unless
from diffulex.server.responses import json_response
from diffulex.server.service import Service

logger = logging.getLogger("diffulex")

_PUBLIC = ("/", "/health")
_LOCAL = re.compile(r"(.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\]")
_PIECE = 64 << 10
_RETRY = {"Retry-After": "1"}
_HEADERS = {"invalid_api_key": {"WWW-Authenticate": "Bearer"}, "queue_full": _RETRY, "not_ready": _RETRY}


class _Gone(Exception):
    """The client has left, or has stopped reading."""


class Guard:
    """Runs the route in a task of its own, which is cancelled when the client leaves. Routes get the body whole."""

    def __init__(self, app: ASGIApp, service: Service, address: str) -> None:
        self._app, self._service, self._options = app, service, service.options
        names = self._options.allowed_hosts if ipaddress.ip_address(address).is_loopback else ["*"]
        self._hosts = {_site(name)[0] for name in ("localhost", self._options.host, *names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # With a body unread, the connection must close: to keep it, uvicorn would read that body to its end.
        unread = "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0
        try:
            if self._options.api_key is None:
                self._check_sender(headers.get("host", "localhost"), headers.get("origin"))
            elif scope["path"] not in _PUBLIC:
                _check_key(self._options.api_key, headers)
            body = await self._read_body(headers, receive) if unread else b""
            unread = False
            await self._run_route(scope, body, receive, send)
        except _Gone:
            pass
        except (HttpError, UsageError) as raised:
            error = raised if isinstance(raised, HttpError) else invalid(raised.field, str(raised))
            if error.code in REJECTIONS:
                self._service.metrics.rejections[error.code] += 1
            extra = _HEADERS.get(error.code, {}) | ({"Connection": "close"} if unread else {})
            # FastAPI's clients look for the message under `detail`.
            response = json_response(error.body() | {"detail": error.message}, error.status_at(scope["path"]), extra)
            await response(scope, receive, send)

    def _check_sender(self, host: str, origin: str | None) -> None:
        """Any web page can make a browser post here, and read the answer by pointing its own name at this machine."""
        if not {"*", _site(host)[0]} & self._hosts:
            raise HttpError("forbidden", f"The host {host!r} is foreign. It needs --allowed-hosts, or --api-key.")
        if origin is not None and _site(origin) != _site(host) and not {"*", origin} & {*self._options.allowed_origins}:
            raise HttpError("forbidden", f"The origin {origin!r} is foreign. It needs --allowed-origins.")

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        self._check_size(int(headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(self._options.client_timeout):
                return await unless(self._service.closed, self._collect(receive))
        except TimeoutError:
            raise HttpError("body_timeout", f"The body did not arrive in {self._options.client_timeout:g} s.") from None

    async def _collect(self, receive: Receive) -> bytes:
        body = bytearray()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise _Gone
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._options.max_body_bytes:
            raise HttpError("body_too_large", f"The body is over the limit of {self._options.max_body_bytes} bytes.")

    async def _run_route(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body, "more_body": False})
        answered = False

        async def send_in_time(message: Message) -> None:
            nonlocal answered
            try:
                for piece in _pieces(message):
                    async with asyncio.timeout(self._options.client_timeout):
                        await send(piece)
            except TimeoutError:
                logger.warning("A client read nothing for %g s, and is dropped.", self._options.client_timeout)
                raise _Gone from None
            answered = message["type"] == "http.response.body" and not message.get("more_body")

        route = asyncio.ensure_future(self._app(scope, inbox.get, send_in_time))
        departure = asyncio.ensure_future(_departure(receive))
        try:
            await asyncio.wait([route, departure], return_when=asyncio.FIRST_COMPLETED)
            if route.done() or answered:  # ASGI reports a complete response as a departure too
                await route
        finally:
            route.cancel()
            departure.cancel()


def _check_key(key: str, headers: Headers) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), key.strip().encode()):
        raise HttpError("invalid_api_key", "The API key is missing or wrong. Send 'Authorization: Bearer KEY'.")


def _site(address: str) -> tuple[str, str]:
    """The name and the port in a Host or an Origin. This machine's names count as one."""
    name, port = re.split(r"(?=:\d+$)|$", address.lower().split("://")[-1], maxsplit=1)
    return "localhost" if _LOCAL.fullmatch(name) else name, port


def _pieces(message: Message) -> Iterator[Message]:
    """uvicorn would take a body of any size off our hands, and keep it for a client that never reads."""
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _PIECE * _PIECE
    for start in range(0, last, _PIECE):
        yield {**message, "body": body[start : start + _PIECE], "more_body": True}
    yield {**message, "body": body[last:]} if last else message


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
