"""The process group of one tensor-parallel engine, and how a call travels from rank 0 to the others."""

import io
import pickle
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from diffulex.contract.errors import UsageError
from diffulex.loading import Shard
from diffulex.parallel.environment import defaults

_TIMEOUT = timedelta(minutes=5)
"""For a rank that lives but is stuck. Idle workers wait on their socket, outside any collective."""
_ABORT_SECONDS = 2
_HANDLING = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
"""On an error, abort the communicator and not the process. PyTorch reads it anew for each group."""


class Group:
    """It is not torch.distributed's default group, so it gets along with other engines and with the user's own."""

    def __init__(self, rendezvous: str, rank: int, size: int, device: torch.device) -> None:
        """Meet the other ranks through the file `rendezvous`. Only gloo or NCCL listen, on a free port."""
        self.device = device
        store = dist.FileStore(rendezvous, size)
        store.set_timeout(timedelta(minutes=1))
        self._backend = _nccl(store, rank, size, device) if device.type == "cuda" else _gloo(store, rank, size)
        self.shard = Shard(rank, size, self._backend)
        self._ending = threading.Event()
        # NCCL's abort doesn't return while a CUDA graph holds its collectives, so it gets a thread of its own. That
        # starts now, since an interpreter that is exiting may refuse to start one.
        self._aborter = threading.Thread(target=self._abort_when_ending, daemon=True)
        if device.type == "cuda":
            self._aborter.start()

    def pack(self, call: object) -> tuple[bytes, list[Tensor]]:
        """A message with the call and its index tensors, and the tensors that `broadcast` must send after it."""
        message = io.BytesIO()
        packer = _Packer(message, self.device)
        packer.dump(call)
        return message.getvalue(), packer.large

    def unpack(self, message: bytes) -> Any:
        return _Unpacker(io.BytesIO(message), self).load()

    def broadcast(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            self._backend.broadcast([tensor], dist.BroadcastOptions()).wait()
        return tensor

    def abort(self) -> None:
        """Release this rank from its collectives. gloo notices a dead peer by itself; NCCL's kernels spin forever."""
        self._ending.set()
        if self._aborter.is_alive():
            self._aborter.join(_ABORT_SECONDS)

    def _abort_when_ending(self) -> None:
        self._ending.wait()
        self._backend.abort()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.device = device
        self.large: list[Tensor] = []

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        if value.is_cpu and not value.is_floating_point():
            return value.numpy()
        self.large.append(value.to(self.device).contiguous())
        return tuple(value.shape), value.dtype


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, group: Group) -> None:
        super().__init__(file)
        self.group = group

    def persistent_load(self, stub: Any) -> Tensor:
        if not isinstance(stub, tuple):
            return torch.from_numpy(stub)
        shape, dtype = stub
        return self.group.broadcast(torch.empty(shape, dtype=dtype, device=self.group.device))


def _gloo(store: dist.Store, rank: int, size: int) -> Any:
    # By default gloo listens on whatever the host name resolves to.
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = _TIMEOUT
    return gloo(store, rank, size, options)


def _nccl(store: dist.Store, rank: int, size: int, device: torch.device) -> Any:
    if not dist.is_nccl_available():
        raise UsageError("Tensor parallelism on GPUs needs NCCL, and this build of PyTorch has none.")
    with defaults(_HANDLING), torch.cuda.device(device):
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        backend: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        # NCCL connects and takes its buffers on first use, which must come before the pool is sized.
        backend.allreduce([torch.zeros(1, device=device)]).wait()
        torch.cuda.synchronize(device)
    return backend
