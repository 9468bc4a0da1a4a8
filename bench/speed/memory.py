"""Peak memory, loading included, in a process that has held nothing else."""

import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from diffulex import Diffulex

from .formats import Variant
from .works import Work

MEMORY_WORK = Work(requests=16, prompt=32, tokens=32, steps_per_block=1)
"""Enough predicted rows that a copy of all their logits would show."""


def peak_bytes(folder: Path, device: str, variant: Variant) -> int:
    """On a CPU the resident memory above the imports, and on a GPU all that PyTorch allocated."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, folder, device, variant, torch.get_num_threads()).result()


def _measure(folder: Path, device: str, variant: Variant, threads: int) -> int:
    from transformers import AutoTokenizer  # noqa: F401 (loading would import it)

    torch.set_num_threads(threads)
    imports = psutil.Process().memory_info().rss
    pages = MEMORY_WORK.requests * MEMORY_WORK.length // MEMORY_WORK.block
    options = MEMORY_WORK.options() | {"num_pages": pages + 1, "page_size": MEMORY_WORK.block}
    with Diffulex(folder, device=device, **variant.options(), **options) as llm:
        MEMORY_WORK.generate(llm, MEMORY_WORK.prompts(llm.config.model.vocab_size, 0))
    return _resident_peak() - imports if device == "cpu" else torch.cuda.max_memory_allocated(device)


def _resident_peak() -> int:
    if sys.platform == "linux":
        # getrusage would give the parent's peak, if that was higher.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
