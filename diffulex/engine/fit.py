"""Whether the weights fit the device, which is known before any is read."""

from pathlib import Path

import psutil
import torch

from diffulex.config import Config
from diffulex.errors import UsageError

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


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def check_weights_fit(config: Config, copies: int = 1) -> None:
    """Refuse a model that can't fit, and say what would. Ranks on a CPU share one memory, as do `copies`."""
    options, architecture = config.options, config.model.architecture
    device, ranks = torch.device(str(options.device)), options.tensor_parallel_size
    parameters, itemsize = architecture.parameters() * copies, getattr(torch, str(options.dtype)).itemsize
    needed, free = parameters * itemsize // (ranks if device.type == "cuda" else 1), _free(device)
    if needed <= free:
        return
    remedies = []
    if itemsize > 2 and needed // 2 <= free:
        remedies.append(f"dtype='bfloat16', which needs {gib(needed / 2)}")
    if copies > 1 and (fewer := free * copies // needed):
        remedies.append(f"data_parallel_size={fewer}")
    if device.type == "cuda":
        sizes = (size for size in architecture.tensor_parallel_sizes() if parameters * itemsize / size <= free)
        remedies += [f"tensor_parallel_size={size}, on as many such GPUs" for size in sizes][:1]
        if 2 * parameters <= _free(torch.device("cpu")):
            remedies.append("device='cpu' with dtype='bfloat16', which is far slower")
    advice = "; or ".join(remedies) or f"a machine with {gib(2 * parameters / copies)} free, and dtype='bfloat16'"
    raise UsageError(
        f"The weights of {config.model.name} need {gib(needed)} of memory in {options.dtype}, but {device} has "
        f"{gib(free)} free. They would fit with {advice}."
    )


def _free(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return available_ram() + int(psutil.swap_memory().free)  # swapping is slow, but it runs
