"""How many pages the pool gets."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from diffulex.contract.engine_options import MAX_BLOCK_SIZE
from diffulex.contract.errors import UsageError
from diffulex.devices import available_ram
from diffulex.engine.planes import Planes
from diffulex.engine.work import Soft, Work
from diffulex.kernels.batch import Batch
from diffulex.kernels.pool import page_bytes
from diffulex.kernels.sampling import SETTINGS, Settings

if TYPE_CHECKING:
    from diffulex.engine.run.decoder_runner import DecoderRunner

_CPU_SHARE = 0.25
"""Of the available memory. The machine has other work, and pages cost nothing until they are used."""
_GPU_HEADROOM = 2**30
"""Bytes left free on a card that others fill, for what CUDA allocates by itself: graphs, kernels and workspaces."""
COSTLIEST = Settings(1.0, top_p=0.9, margin=True, entropy=True, drawn=True, best=2, probs=True, scored=0)


def usable_memory(device: torch.device, utilization: float) -> int:
    """Bytes: on a GPU all that the engine may hold, what it holds now included; on a CPU what is available."""
    if device.type != "cuda":
        return available_ram()
    free, total = torch.cuda.mem_get_info(device)
    return min(int(total * utilization), free + torch.cuda.memory_reserved(device) - _GPU_HEADROOM)


def open_pool(runner: "DecoderRunner", graphs: bool) -> int:
    """Size and allocate the pool on every rank, and give the number of pages."""
    on_cuda, options = runner.device.type == "cuda", runner.config.options
    size = page_bytes(runner.model.attention_shapes, options.page_size, runner.dtype, options.kv_cache_dtype)
    num_pages = options.num_pages
    if num_pages is None:
        plane_pages = sum(Planes(runner.config).pages(runner.config.strategy().planes, runner.max_keys).values())
        request = -(-runner.max_keys // options.page_size) + plane_pages
        if on_cuda:
            fit = _spare_gpu_memory(runner, graphs) // size - 1
        else:
            available = runner.on_ranks("usable_memory") // size - 1
            fit = max(int(available * _CPU_SHARE), min(request, available))
        if fit < 1:
            advice = "Lower max_model_len or max_num_batched_tokens, or raise gpu_memory_utilization."
            raise UsageError(f"No memory is left for K/V on {runner.device}. {advice if on_cuda else ''}".strip())
        num_pages = min(fit, request * options.max_num_reqs)
    try:
        runner.on_ranks("allocate", num_pages, options.page_size)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        needs = f"{num_pages} pages of K/V need {num_pages * size / 2**30:.1f} GiB"
        raise UsageError(f"{needs}, more than {runner.device} has free. Lower num_pages.") from error
    return num_pages


def _spare_gpu_memory(runner: "DecoderRunner", graphs: bool) -> int:
    """The bytes that the engine may still take beside the largest step."""
    device, options = runner.device, runner.config.options
    # A span that can't be split runs alone, even beyond the token budget.
    # A self-conditioned model's context is causal and can be, however long it is.
    longest = MAX_BLOCK_SIZE if runner.config.model.self_conditioned else runner.max_keys
    runner.on_ranks("allocate", 0, options.page_size)
    torch.cuda.reset_peak_memory_stats(device)
    resting = torch.cuda.memory_reserved(device)
    runner.launch(_largest_work(max(options.max_num_batched_tokens, longest), options.page_size)).wait()
    peak = torch.cuda.max_memory_reserved(device)
    return int(runner.on_ranks("usable_memory") - peak - graphs * (peak - resting))  # graphs have memory of their own


def _largest_work(rows: int, page_size: int) -> Work:
    """One request with every row soft, wanted and visible. All its pages are the scratch page of an empty pool."""
    batch = Batch.of_text(torch.zeros(rows, dtype=torch.int64), causal=False)
    batch.slots, batch.page_size = batch.positions % page_size, page_size
    batch.page_table, batch.is_soft = batch.ids.new_zeros(1, -(-rows // page_size)), torch.ones(rows, dtype=torch.bool)
    return Work(batch, np.array([COSTLIEST] * rows, SETTINGS), soft=Soft(np.zeros((rows, 2, 2), np.float32), []))
