"""The process that is Ray's driver. It starts the actors and carries their mail, unread.

Ray takes over its driver's signal handlers, exception hook and environment, allows one connection a process, and
ties a local cluster to the thread that started it. In a process of its own, none of that touches the user's.
"""

import contextlib
import logging
import os
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any
from unittest import mock

import ray

from diffulex.contract.errors import UsageError
from diffulex.parallel.data.actor import DiffulexReplica, drain
from diffulex.parallel.process import Failure, run_child

_PLACEMENT_SECONDS = 120


def main(parent: Connection) -> None:
    os.dup2(2, 1)  # Ray relays what the replicas print, and the user's stdout may be data
    address, count, needs = parent.recv()
    if address is None:
        start_local({name: amount * count for name, amount in needs.items()})
    else:
        _join(address)
    actors = _place(count, needs)
    sending = threading.Lock()
    inboxes: list[SimpleQueue[bytes]] = [SimpleQueue() for _ in actors]
    for index, actor in enumerate(actors):
        threading.Thread(target=_deliver, args=(actor, inboxes[index]), daemon=True).start()
        threading.Thread(target=_collect, args=(actor, index, parent, sending), daemon=True).start()
    while True:
        index, message = parent.recv()
        inboxes[index].put(message)


def start_local(resources: dict[str, int]) -> str:
    """Start a Ray for this process alone, and give its address. The environment must be `link.local_env()`."""
    # With the dashboard and usage reports both off, Ray still starts the dashboard's process, which then asks the
    # cloud providers' metadata servers where it is. No setting stops that. (None, None) means "it didn't start".
    with mock.patch("ray._private.services.start_api_server", return_value=(None, None)):
        ray.init(
            "local",
            num_cpus=resources["CPU"],
            num_gpus=resources["GPU"],
            resources={"TPU": 0},  # looking for these asks a metadata server too
            object_store_memory=256 << 20,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
    return str(ray.get_runtime_context().gcs_address)


def _join(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"Can't join the Ray cluster at {address}: {error}") from error


def _place(count: int, needs: dict[str, int]) -> list[Any]:
    each = " and ".join(f"{amount} {name}" for name, amount in needs.items() if amount)
    asked = f"data_parallel_size is {count}, and each replica needs {each} on one node"
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(int(min(node.get(name, 0) // amount for name, amount in needs.items() if amount)) for node in nodes)
    if room < count:
        raise UsageError(f"{asked}, but the Ray cluster can hold {room}.")
    actor = ray.remote(DiffulexReplica).options(num_cpus=needs["CPU"], num_gpus=needs["GPU"], max_concurrency=2)
    actors: list[Any] = [actor.remote() for _ in range(count)]
    try:
        ray.get([each.put.remote([]) for each in actors], timeout=_PLACEMENT_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise UsageError(f"{asked}, but the Ray cluster has had no room for {_PLACEMENT_SECONDS} seconds.") from None
    return actors


def _deliver(actor: Any, inbox: "SimpleQueue[bytes]") -> None:
    """One call at a time, since an actor with threads keeps no order."""
    with contextlib.suppress(ray.exceptions.RayError):
        while True:
            ray.get(actor.put.remote(drain(inbox)))
    ray.kill(actor)  # mail was lost, so it must count as dead, which `_collect` reports


def _collect(actor: Any, index: int, parent: Connection, sending: threading.Lock) -> None:
    last = None
    while not isinstance(last, Failure):
        try:
            messages = ray.get(actor.take.remote())
        except ray.exceptions.RayError as error:
            messages = [Failure("Its process ended, or Ray lost it.", str(error))]
        with sending, contextlib.suppress(OSError):  # the main thread sees to a parent that is gone
            for last in messages:
                parent.send((index, last))
    ray.kill(actor)


if __name__ == "__main__":
    run_child(main)
