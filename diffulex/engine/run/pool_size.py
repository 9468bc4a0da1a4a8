"""How many pages the pool gets."""

import torch

from diffulex.contract.engine_options import MAX_BLOCK_SIZE, EngineOptions
from diffulex.contract.errors import UsageError
from diffulex.engine.run.graphs import BUCKETS
from diffulex.engine.run.runner import Runner
from diffulex.kernels.batch import Batch
from diffulex.kernels.pool import page_bytes
from diffulex.kernels.sampling import Sampler

_CPU_SHARE = 0.25
"""Of the available memory. The machine has other work, and pages cost nothing until they are used."""


def allocate_pool(runner: Runner, sampler: Sampler, options: EngineOptions) -> int:
    """Size and allocate the runner's pool, record its graphs, and return the number of pages."""
    on_cuda = runner.device.type == "cuda"
    graphs = on_cuda and runner.ops.capturable and not options.enforce_eager
    size = page_bytes(runner.model.attention_shapes, options.page_size, runner.dtype, options.kv_cache_dtype)
    num_pages = options.num_pages
    if num_pages is None:
        request = -(-runner.max_keys // options.page_size)
        if on_cuda:
            fit = _spare_gpu_memory(runner, sampler, options, graphs) // size - 1
        else:
            available = runner.usable_memory(options.gpu_memory_utilization) // size - 1
            fit = max(int(available * _CPU_SHARE), min(request, available))
        if fit < 1:
            advice = "Lower max_model_len or max_num_batched_tokens, or raise gpu_memory_utilization."
            raise UsageError(f"No memory is left for K/V on {runner.device}. {advice if on_cuda else ''}".strip())
        num_pages = min(fit, request * options.max_num_reqs)
    try:
        runner.allocate(num_pages, options.page_size)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        needs = f"{num_pages} pages of K/V need {num_pages * size / 2**30:.1f} GiB"
        raise UsageError(f"{needs}, more than {runner.device} has free. Lower num_pages.") from error
    if graphs:
        runner.capture()
    return num_pages


@torch.inference_mode()
def _spare_gpu_memory(runner: Runner, sampler: Sampler, options: EngineOptions, graphs: bool) -> int:
    """The bytes that the engine may still take beside the largest step."""
    device = runner.device
    # A span that can't be split runs alone, even beyond the token budget.
    # A self-conditioned model's context is causal and can be, however long it is.
    longest = MAX_BLOCK_SIZE if runner.config.model.self_conditioned else runner.max_keys
    rows = max(options.max_num_batched_tokens, longest)
    runner.allocate(0, options.page_size)
    torch.cuda.reset_peak_memory_stats(device)
    resting = torch.cuda.memory_reserved(device)
    hidden = runner.forward(_largest_batch(runner, rows, options.page_size))
    # Graphs keep working memory of their own.
    for_graphs = (torch.cuda.max_memory_reserved(device) - resting) * min(1, BUCKETS[-1] / rows) if graphs else 0
    # The scratch page made these rows meaningless, and perhaps NaN.
    sampler.worst_case(runner, torch.zeros_like(hidden))
    torch.cuda.synchronize(device)
    allowed = runner.usable_memory(options.gpu_memory_utilization)
    return int(allowed - torch.cuda.max_memory_reserved(device) - for_graphs)


def _largest_batch(runner: Runner, rows: int, page_size: int) -> Batch:
    """One request with every row soft, wanted and visible. All its pages are the scratch page of an empty pool."""
    positions = torch.arange(rows)
    return Batch(
        ids=torch.zeros_like(positions),
        positions=positions,
        slots=positions % page_size,
        see=torch.full_like(positions, rows),
        anchors=positions,
        starts=torch.tensor([0, rows]),
        page_table=positions.new_zeros(1, -(-rows // page_size)),
        wanted=positions,
        page_size=page_size,
        max_keys=rows,
        soft=torch.zeros(rows, runner.config.model.hidden_size, dtype=runner.dtype, device=runner.device),
        is_soft=torch.ones(rows, dtype=torch.bool),
    )
