"""A tensor-parallel rank other than 0: a runner that repeats rank 0's calls."""

from multiprocessing.connection import Connection

import torch

from diffulex.engine.run.decoder_runner import DecoderRunner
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
    runner = DecoderRunner(config, group.shard)
    parent.send(None)
    while True:
        method, args, wants_reply = group.unpack(parent.recv_bytes())
        runner.on_ranks(method, *args)
        if wants_reply:
            parent.send(None)


if __name__ == "__main__":
    run_child(main)
