"""A tensor-parallel rank other than 0: a runner that repeats rank 0's calls."""

from multiprocessing.connection import Connection
from operator import methodcaller

import torch

from diffulex.engine.run.runner import Runner
from diffulex.parallel.process import run_child
from diffulex.parallel.tensor.group import Group


def main(parent: Connection) -> None:
    parent.send(None)  # the imports are done, so the rendezvous, which can't be interrupted, will be short
    config, rendezvous, rank, threads = parent.recv()
    torch.set_num_threads(threads)
    device = torch.device(config.options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group = Group(rendezvous, rank, config.options.tensor_parallel_size, device)
    runner = Runner(config, group.shard)
    parent.send(None)
    with torch.inference_mode():
        while True:
            method, args, wants_reply = group.unpack(parent.recv_bytes())
            if wants_reply:
                parent.send(methodcaller(method, *args)(runner))
            else:
                methodcaller(method, *args)(runner)


if __name__ == "__main__":
    run_child(main)
