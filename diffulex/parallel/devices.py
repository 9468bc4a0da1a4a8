"""How many ranks and replicas this machine can hold, and what each of them is given."""

import dataclasses
import os

import torch

from diffulex.config import Config
from diffulex.contract.errors import UsageError

_PROCESSES_PER_CORE = 4
"""Sharing cores is fine for trying a setup out. More than this is a slip that would exhaust the memory."""


def gpus(config: Config) -> range:
    """The indices of the GPUs that the engine may use: its `device`, and those after it."""
    device = torch.device(str(config.options.device))
    if device.type != "cuda":
        return range(0)
    return range(torch.cuda.current_device() if device.index is None else device.index, torch.cuda.device_count())


def check_devices(config: Config) -> None:
    tensor, data = config.options.tensor_parallel_size, config.options.data_parallel_size
    asked = f"tensor_parallel_size {tensor} and data_parallel_size {data} need {tensor * data}"
    field = "tensor_parallel_size" if tensor > 1 else "data_parallel_size"
    if config.options.device == "mps":
        if tensor * data > 1:
            raise UsageError(f"{asked} GPUs, but device='mps' is one.", field=field)
    elif config.options.device != "cpu":
        if tensor * data > len(found := gpus(config)):
            raise UsageError(f"{asked} GPUs, but PyTorch finds {len(found)} from cuda:{found.start} on.", field=field)
    elif tensor * data > _PROCESSES_PER_CORE * (cores := os.cpu_count() or 1):
        message = f"{asked} processes, more than {_PROCESSES_PER_CORE} for each of the {cores} CPU cores."
        raise UsageError(message, field=field)


def for_process(config: Config, **options: object) -> Config:
    """The config with other options, and without the user's strategy, which another process may not know."""
    return dataclasses.replace(
        config,
        options=dataclasses.replace(config.options, **options),  # type: ignore[arg-type]
        decoding_strategy=config.model.default_strategy,
        decoding_options={},
    )
