"""Which device to run on, what memory the host has, and why a GPU that is there can't be used."""

import os
import platform
import shutil
import subprocess
import warnings
from pathlib import Path

import psutil
import torch

from diffulex.contract.errors import UsageError, warn

_BUILDS = ((580, "cu130"), (525, "cu126"))
"""PyTorch's CUDA builds, newest first, each with the oldest NVIDIA driver that runs it."""
_CGROUP = Path("/sys/fs/cgroup")


def choose_device(asked: str | None, local: bool) -> str:
    """`local` is false where a cluster's nodes run the model, whose devices can't be seen from here."""
    if asked is None:
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            if torch.cuda.is_available():
                return "cuda"
        if local and (advice := _idle_gpu(" ".join(str(each.message) for each in complaints))):
            warn(f"Running on the CPU. {advice} Set device='cpu' if the CPU is what you want.")
        elif local and torch.backends.mps.is_available():
            warn(
                "Running on the CPU. device='mps' uses this Mac's GPU and may be faster, but has never been run on a "
                "Mac. Set device='cpu' if the CPU is what you want."
            )
        return "cpu"
    kind, colon, index = asked.partition(":")
    if asked not in ("cpu", "mps") and not (kind == "cuda" and (index.isdecimal() or not colon)):
        raise UsageError(f"device must be cpu, cuda, cuda:N or mps, not {asked!r}.", field="device")
    if asked == "mps" and not (local and torch.backends.mps.is_available()):
        raise UsageError("device is mps, but PyTorch finds no Apple GPU in this process.", field="device")
    if local and kind == "cuda":
        usable = torch.cuda.is_available()
        if int(index or 0) >= (count := torch.cuda.device_count() if usable else 0):
            advice = "" if usable else _idle_gpu("")
            raise UsageError(
                f"device is {asked}, but PyTorch finds {count} CUDA devices. {advice}".strip(), field="device"
            )
    return asked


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


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = (line for line in (info.read_text() if info.exists() else "").splitlines() if line.startswith("model name"))
    return next(names, f":{platform.machine()}").partition(":")[2].strip()


def _idle_gpu(complaint: str) -> str:
    """What keeps PyTorch from an NVIDIA GPU, and what to install. Empty if there is none, or if the user hides it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    card, driver = ask_the_driver()
    if not (card or complaint or torch.cuda.device_count()):
        return ""
    build = "no CUDA support" if torch.version.cuda is None else f"a build for CUDA {torch.version.cuda}"
    found = f"{card}, with driver {driver}" if card else "an NVIDIA GPU"
    cause = f"This machine has {found}, but PyTorch {torch.__version__}, with {build}, can't use it."
    major = int(driver.partition(".")[0]) if driver[:1].isdecimal() else _BUILDS[-1][0]
    fitting = next((name for oldest, name in _BUILDS if major >= oldest), None)
    if fitting is None:
        return f"{cause} Install an NVIDIA driver of version {_BUILDS[-1][0]} or later."
    version, index = torch.__version__.partition("+")[0], f"https://download.pytorch.org/whl/{fitting}"
    return f"{cause} Update the driver, or run `pip install --force-reinstall torch=={version} --index-url {index}`."


def ask_the_driver() -> tuple[str, str]:
    """The first card's name and the driver's version, or two empty strings."""
    if (tool := shutil.which("nvidia-smi")) is None:
        return "", ""
    try:
        query = [tool, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return "", ""
    card, _, driver = answer.partition("\n")[0].rpartition(",")
    return card.strip(), driver.strip()
