"""Whether the weights fit the device, which is known before any is read."""

import psutil
import torch

from diffulex.config import Config
from diffulex.console.terminal import gib
from diffulex.contract.errors import UsageError
from diffulex.devices import available_ram
from diffulex.models.inspected import ModelInfo


def weight_bytes(info: ModelInfo, dtype: str, quantization: str | None = None) -> int:
    """From the config alone. For a quantised checkpoint it is the least, since some layers may be left as floats."""
    architecture = info.architecture
    parameters = architecture.parameters()
    if info.scheme is None:
        return parameters * int(1 if quantization else getattr(torch, dtype).itemsize)
    vocabulary = architecture.vocab_size * architecture.hidden_size * (1 if architecture.tied_head else 2)
    return 2 * vocabulary + (parameters - vocabulary) * info.scheme.bits // 8


def check_weights_fit(config: Config, copies: int = 1) -> None:
    """Refuse a model that can't fit, and say what would. Ranks on a CPU share one memory, as do `copies`."""
    options, info = config.options, config.model
    device, ranks = torch.device(str(options.device)), options.tensor_parallel_size
    whole, sharers = weight_bytes(info, str(options.dtype), options.quantization), ranks if device.type == "cuda" else 1
    needed, free = whole * copies // sharers, _free(device)
    if needed <= free:
        return
    held = info.scheme.name if info.scheme else options.quantization or options.dtype
    halved, quartered = weight_bytes(info, "bfloat16"), weight_bytes(info, "bfloat16", "int8")
    smaller = {"dtype='bfloat16'": halved, "quantization='int8'": quartered}
    smaller = {setting: size for setting, size in smaller.items() if size < whole}
    remedies = [
        f"{setting}, which needs {gib(size * copies / sharers)}"
        for setting, size in smaller.items()
        if size * copies // sharers <= free
    ]
    if copies > 1 and (fewer := free * copies // needed):
        remedies.append(f"data_parallel_size={fewer}")
    if device.type == "cuda":
        sizes = (size for size in info.architecture.tensor_parallel_sizes() if whole * copies / size <= free)
        remedies += [f"tensor_parallel_size={size}, on as many such GPUs" for size in sizes][:1]
        if min(whole, halved) * copies <= _free(torch.device("cpu")):
            remedies.append("device='cpu' with dtype='bfloat16', which is far slower")
    least = f"a machine with {gib(quartered)} free" + (", and quantization='int8'" if smaller else "")
    raise UsageError(
        f"The weights of {info.name} need {gib(needed)} of memory in {held}, but {device} has "
        f"{gib(free)} free. They would fit with {'; or '.join(remedies) or least}."
    )


def _free(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return available_ram() + int(psutil.swap_memory().free)  # swapping is slow, but it runs
