"""What the engine asks of a model on its device. `launch` is the one call of a step."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from diffulex.config import Config
from diffulex.contract.engine_options import MAX_BLOCK_SIZE
from diffulex.engine.run.ticket import Ticket
from diffulex.engine.work import Work
from diffulex.kernels import select_ops

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
WHILE_LOADING = "Free the card of other programs, or set quantization='int8' or a larger tensor_parallel_size."
_WHILE_RUNNING = (
    "Lower gpu_memory_utilization or num_pages, which leaves more beside the K/V pool, or lower "
    "max_num_batched_tokens and max_model_len, which makes the largest step smaller."
)


class Runner(ABC):
    model: nn.Module
    is_altered = False
    """The model holds hooks or modules of the user's, whose effect can't be known."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = torch.device(str(config.options.device))
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.dtype = DTYPES[str(config.options.dtype)]
        self.ops = select_ops(self.device, config.options.kernels, self.dtype)
        self.choices: dict[str, str] = {}
        """The kernels that the device has chosen."""

    @abstractmethod
    def launch(self, work: Work) -> Ticket:
        """Queue the work on the device, and don't wait for it."""

    @abstractmethod
    def open_pool(self) -> int:
        """Replace the pool by an empty one for the present config, and give its pages, less the scratch page."""

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def describe(self) -> str:
        """The device, dtype, kernels and memory, in a few words."""

    @abstractmethod
    def set_asleep(self, asleep: bool) -> None:
        """Asleep, it has no pool, and the weights of a GPU are in the host's memory. Waking brings the weights back."""

    @property
    def max_keys(self) -> int:
        """The furthest that a span can reach."""
        return self.config.max_model_len + MAX_BLOCK_SIZE

    def on_ranks(self, method: str, *args: Any) -> Any:
        """Call a method of the runner on every device that holds a share of the model, and give this one's result."""
        return getattr(self, method)(*args)

    def configure(self, config: Config) -> None:
        """Take new limits for the same model. They apply from the next `open_pool`."""
        self.config = config

    def lend_model(self) -> nn.Module:
        """The model, for a user who may change it."""
        return self.model

    def has_changed(self) -> bool:
        """Whether the user has changed the model since the last call, in a way that outdates what the pool holds."""
        return False

    def close(self) -> None:
        """Give the weights and the pool back. The runner can't be used afterwards."""
        vars(self).pop("model", None)

    @contextlib.contextmanager
    def on_device(self, remedy: str = _WHILE_RUNNING) -> Iterator[None]:
        """If the device runs out of memory meanwhile, the error starts with what to do."""
        try:
            # Triton launches on the current device, and each thread has its own.
            with torch.no_grad(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                yield
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(f"The GPU ran out of memory. {remedy}\n{error}") from error
