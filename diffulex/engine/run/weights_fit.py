"""Whether the weights fit the device, which is known before any is read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from diffulex.config import Config
from diffulex.contract.errors import UsageError
from diffulex.kernels import Matrix
from diffulex.models.inspected import ModelInfo

_CGROUP = Path("/sys/fs/cgroup")


def available_ram() -> int:
    """Bytes, within the limit of a container or of a cluster's job."""
    available: int = psutil.virtual_memory().available
    own = Path("/proc/self/cgroup")
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2 has one tree, and version 1 a tree for each controller
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(path), *Path(path).parents):
                file = _CGROUP / controllers / group.relative_to("/") / name
                if file.exists() and (limit := file.read_text().strip()).isdecimal():
                    available = min(available, max(0, int(limit) - psutil.Process().memory_info().rss))
    return available


@contextlib.contextmanager
def advising(remedy: str) -> Iterator[None]:
    """If the device runs out of memory meanwhile, the error starts with what to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if error.__cause__ is not None:  # it has its advice already
            raise
        raise torch.OutOfMemoryError(f"The GPU ran out of memory. {remedy}\n{error}") from error


def gib(size: float) -> str:
    power, unit = (30, "GiB") if size >= 2**30 else (20, "MiB") if size >= 2**17 else (10, "KiB")
    return f"{size / 2**power:.1f} {unit}"


def describe_weights(model: torch.nn.Module) -> str:
    """The size of the matrices that this rank holds, and their formats where they are quantised."""
    matrices = [module for module in model.modules() if isinstance(module, Matrix)]
    kinds = " and ".join(sorted({matrix.format.kind for matrix in matrices if not matrix.format.is_float}))
    return f"{gib(sum(matrix.nbytes for matrix in matrices))} for {f'{kinds} weights'.strip()}"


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
    if needed <= free or getattr(info.architecture, "module", None) is not None:  # the user's is loaded already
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
