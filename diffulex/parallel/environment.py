"""NCCL's settings. It reads its own once for the whole process, so they are set only in a process that is ours."""

import contextlib
import os
from collections.abc import Iterator, Mapping

OWN_PROCESS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
"""Listen on loopback only, and on no fixed port. A trainer in the same process could then reach no other machine."""


@contextlib.contextmanager
def defaults(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those that the user hasn't, for a while."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
