"""The driver's line to its replicas, through the gateway process."""

import contextlib
import os
import re
import secrets
import socket
import threading
import weakref
from queue import SimpleQueue

from diffulex.config import Config
from diffulex.contract.errors import UsageError
from diffulex.parallel.devices import check_devices, gpus
from diffulex.parallel.process import Child, Failure

Mail = tuple[int, bytes | Failure]
"""A replica's index and its report, or else the cause of its death."""

_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite the name, on any system: Ray takes 127.0.0.1 for its address, and doesn't look for a route to the outside."""


class RayLink:
    """Threads do the reading and writing, so that Ctrl-C never cuts a message in two."""

    def __init__(self, config: Config) -> None:
        options = config.options
        if options.ray_address is None:
            check_devices(config)
            env = local_env() | _visible(gpus(config))
        else:
            env = _cluster_env(options.ray_address)
        size = options.tensor_parallel_size
        needs = {"CPU": size, "GPU": 0 if options.device == "cpu" else size}
        self.mail: SimpleQueue[Mail] = SimpleQueue()
        self._outgoing: SimpleQueue[object] = SimpleQueue()
        self._outgoing.put((options.ray_address, options.data_parallel_size, needs))
        child = Child("diffulex.parallel.data.gateway", env)
        self._stop = weakref.finalize(self, _stop, child, self._outgoing)
        threading.Thread(target=_write, args=(child, self._outgoing), daemon=True).start()
        threading.Thread(target=_read, args=(child, self.mail, options.data_parallel_size), daemon=True).start()

    def send(self, index: int, message: bytes) -> None:
        """It doesn't block, and keeps the order."""
        self._outgoing.put((index, message))

    def close(self) -> None:
        self._stop()


def local_env() -> dict[str, str]:
    """For a Ray that nobody else can reach, and that reaches nobody."""
    return _LOOPBACK | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` would build a new environment for the replicas
        "RAY_AUTH_MODE": "token",  # loopback is open to the machine's other users
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def _visible(indices: range) -> dict[str, str]:
    if not indices:
        return {}
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": ",".join(names.split(",")[i] if names else str(i) for i in indices)}


def _cluster_env(address: str) -> dict[str, str]:
    if address == "auto":
        return {}
    found = re.fullmatch(r"(?:ray://)?\[?([^/\[\]]+?)\]?:(\d{1,5})", address)
    if found is None or int(found[2]) > 65535:
        raise UsageError(f"ray_address must be HOST:PORT, ray://HOST:PORT or auto, not {address!r}.")
    try:
        socket.create_connection((found[1], int(found[2])), timeout=10).close()  # Ray would retry for many minutes
    except OSError as error:
        raise UsageError(f"Nothing answers at ray_address {address}: {error}.") from None
    return _LOOPBACK if found[1] in ("127.0.0.1", "localhost") else {}


def _write(child: Child, outgoing: "SimpleQueue[object]") -> None:
    with contextlib.suppress(OSError):  # `_read` reports the gateway's end
        for message in iter(outgoing.get, None):
            child.connection.send(message)


def _read(child: Child, mail: "SimpleQueue[Mail]", count: int) -> None:
    for message in child.messages():
        for each in [(index, message) for index in range(count)] if isinstance(message, Failure) else [message]:
            mail.put(each)


def _stop(child: Child, outgoing: "SimpleQueue[object]") -> None:
    outgoing.put(None)
    child.kill()  # a cluster ends the actors of a driver that is gone
