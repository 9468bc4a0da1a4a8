"""What is checked and said of a decoder once it is loaded."""

import torch

from diffulex.config import Config
from diffulex.console.terminal import gib
from diffulex.contract.engine_options import EngineOptions
from diffulex.kernels import Linear, Matrix, Pool
from diffulex.kernels.pool import page_bytes
from diffulex.kernels.selfcheck import Comparison, Heads, Mixture
from diffulex.models.decoder import Decoder
from diffulex.models.moe import MixtureOfExperts


def check_kernels(model: Decoder, config: Config, device: torch.device, dtype: torch.dtype) -> None:
    """Raise KernelError unless the ops agree with their twins on this model's shapes."""
    info, options, layers = config.model, config.options, model.architecture.layers
    heads = [
        Heads(shape, len(layer.attention.rope.frequencies), layer.attention.values_from_keys)
        for shape, layer in zip(model.attention_shapes, layers, strict=True)
    ]
    matrices = [(each.weight.format, each.weight.inputs) for each in model.modules() if isinstance(each, Linear)]
    mixtures = [_mixture(module) for module in model.modules() if isinstance(module, MixtureOfExperts)]
    Comparison(model.ops, device, dtype).model(
        heads, mixtures, info.hidden_size, info.vocab_size, options.page_size, matrices, options.kv_cache_dtype
    )


def _mixture(module: MixtureOfExperts) -> Mixture:
    its, is_shared = module.experts, module.shared is not None
    formats = its.gate_up.format, its.down.format
    return Mixture(its.count, module.router.routing, its.width, its.activation, formats, is_shared)


def describe(model: Decoder, options: EngineOptions, device: torch.device, pool: Pool | None) -> str:
    matrices = [module for module in model.modules() if isinstance(module, Matrix)]
    kinds = " and ".join(sorted({matrix.format.kind for matrix in matrices if not matrix.format.is_float}))
    weights = f"{gib(sum(matrix.nbytes for matrix in matrices))} for {f'{kinds} weights'.strip()}"
    size = pool.num_pages * page_bytes(pool.shapes, pool.page_size, pool.dtype, options.kv_cache_dtype) if pool else 0
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    kv = "K/V" if options.kv_cache_dtype == "auto" else f"{options.kv_cache_dtype} K/V"
    ranks = f" on each of {options.tensor_parallel_size} ranks" if options.tensor_parallel_size > 1 else ""
    return (
        f"{device}{card} in {options.dtype} with the {model.ops.name} kernels, using {weights} and up to {gib(size)} "
        f"for {kv}{ranks}"
    )
