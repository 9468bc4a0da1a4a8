"""The life of the server's process: listen, load, serve, drain, exit."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType

import uvicorn

from diffulex.api import Diffulex
from diffulex.console.logs import borrowed_logger
from diffulex.contract.errors import UsageError, warn
from diffulex.profiler import Profiler
from diffulex.server.app import create_app
from diffulex.server.defaults import RequestDefaults
from diffulex.server.errors import HttpError
from diffulex.server.options import ServerOptions
from diffulex.server.service import Service

logger = logging.getLogger("diffulex")

_POLL = 0.02
_LAST_WORDS = 0.5  # seconds for the final answers to go out, once the drain is over
_LINGER = 2.0  # seconds for which a failed server still says so on /health
_ENGINE_EXIT = 1.0  # seconds for the engine to close, at the least
_SEND_BUFFER = 128 << 10  # left alone, the kernel would keep megabytes for each client that doesn't read


def serve(
    load: Callable[[], Diffulex],
    options: ServerOptions,
    profiler: Profiler | None = None,
    defaults: RequestDefaults | None = None,
) -> int:
    """Serve until a signal (exit status 0) or until the engine fails (1). The port opens before the model loads."""
    with _logging_at(options.log_level):
        with _listen(options) as listener, asyncio.Runner() as runner:
            service = Service(load, options, profiler, defaults or RequestDefaults())
            server = _Server(service, listener.getsockname()[0])
            runner.run(server.serve([listener]))
        service.worker.stop()
        service.worker.join(max(_ENGINE_EXIT, server.deadline - time.monotonic()) if service.capacity else _ENGINE_EXIT)
    if isinstance(service.error, UsageError) and not service.capacity:
        raise service.error
    status = int(service.error is not None)
    if service.worker.is_alive():
        # A load or a forward can't be interrupted, and torch aborts if the interpreter ends around it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


class _Server(uvicorn.Server):
    """uvicorn would close the port at a signal. This one keeps it open while it drains, to answer 503."""

    def __init__(self, service: Service, address: str) -> None:
        app, level = create_app(service, address), service.options.log_level
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, log_level=level))
        self.service = service
        self.deadline = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # A second signal ends the drain at once.
        self.deadline = time.monotonic() + (0 if self.deadline else self.service.options.drain_timeout)
        self.service.post(self.service.drain)

    async def main_loop(self) -> None:
        self.service.worker.start()
        ticking = asyncio.create_task(super().main_loop())
        await self.service.closed
        if self.service.error is None:
            logger.info("Draining, for at most %g s.", self.service.options.drain_timeout)
            await self._until_answered(lambda: self.deadline)
            self.service.end_all(HttpError("shutdown", "The server shut down before the request ended."))
        elif self.service.capacity:
            self.deadline = time.monotonic() + self.service.options.drain_timeout  # for the engine to end its processes
            await asyncio.sleep(_LINGER)
        cutoff = time.monotonic() + _LAST_WORDS
        await self._until_answered(lambda: cutoff)
        self.should_exit = True
        await ticking

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        cutoff = time.monotonic() + _LAST_WORDS
        await self._until_answered(lambda: cutoff)

    async def _until_answered(self, deadline: Callable[[], float]) -> None:
        while time.monotonic() < deadline() and (
            self.server_state.tasks
            or any(connection.transport.get_write_buffer_size() for connection in self.server_state.connections)
        ):
            await asyncio.sleep(_POLL)


def _listen(options: ServerOptions) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        try:
            family, kind, protocol, _, address = min(
                socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM),
                key=lambda found: found[0] != socket.AF_INET,
            )
            listener = on_error.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            listener.bind(address)
            listener.listen()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"Cannot listen on {options.host}, port {options.port}: {error}") from None
        on_error.pop_all()
    host, port = listener.getsockname()[:2]
    if options.api_key is None and not ipaddress.ip_address(host).is_loopback:
        warn(f"Anyone who can reach {host} can use this server. Set --api-key.")
    print(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)
    return listener


@contextlib.contextmanager
def _logging_at(level: str) -> Iterator[None]:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with borrowed_logger() as ours, borrowed_logger("uvicorn") as uvicorns:
        for each in (ours, uvicorns):
            each.handlers, each.propagate = [handler], False
            each.setLevel(uvicorn.config.LOG_LEVELS[level])
        yield
