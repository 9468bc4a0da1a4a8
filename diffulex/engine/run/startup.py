"""What is checked, chosen and said of a decoder once it is loaded."""

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from diffulex import kernels
from diffulex.config import Config
from diffulex.console.terminal import gib
from diffulex.contract.engine_options import EngineOptions
from diffulex.devices import cpu_name
from diffulex.engine.run.recorder import cuda_recorder
from diffulex.kernels import Linear, Matrix, Pool
from diffulex.kernels.choosing import Contest, Judge, Outcomes, cache_folder, choose, hold
from diffulex.kernels.contests import Contests, Routed
from diffulex.kernels.pool import page_bytes
from diffulex.kernels.selfcheck import Comparison, Heads, Mixture
from diffulex.models.decoder import Decoder
from diffulex.models.moe import MixtureOfExperts
from diffulex.models.shard import Shard

_WORTH_TUNING = 2**26
"""With fewer weights, a step on a GPU takes as long as its launches."""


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


def tune_kernels(
    model: Decoder, config: Config, device: torch.device, dtype: torch.dtype, shard: Shard
) -> dict[str, str]:
    """Let the device choose its kernels, if it is to, and name its choices. Every rank must call this."""
    options, on_cuda = config.options, device.type == "cuda" and model.ops.capturable
    usual = on_cuda and model.architecture.parameters() >= _WORTH_TUNING
    if not (usual if options.tune_kernels is None else options.tune_kernels):
        return {}
    mixtures = [module for module in model.modules() if isinstance(module, MixtureOfExperts)]
    routed = [Routed(each.experts, each.router.routing.picks, each.shared_as_expert()) for each in mixtures]
    offered = Contests(model.ops, device, dtype)
    contests: list[Contest[Any]] = [
        *offered.products(model),
        *offered.experts(routed),
        *offered.attention(model.attention_shapes, options.page_size, options.kv_cache_dtype),
    ]
    judge = (
        Judge(lambda: torch.cuda.device(device), lambda run: cuda_recorder()(run), threads=4) if on_cuda else Judge()
    )
    outcomes = hold(contests, judge, _cache_file(model.ops.name, device, dtype))
    torch.cuda.empty_cache()
    return choose(contests, _of_all_ranks(outcomes, shard, device), quiet=shard.rank > 0)


def _cache_file(ops: str, device: torch.device, dtype: torch.dtype) -> Path:
    """It is named for all that a timing depends on, our kernels' code included."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else (cpu_name(), torch.get_num_threads())
    triton = [package.version for package in metadata.distributions(name="triton")]
    key = hashlib.sha256(repr((card, device.type, ops, dtype, torch.__version__, torch.version.cuda, triton)).encode())
    for path in sorted(Path(kernels.__file__).parent.rglob("*.py")):
        key.update(path.read_bytes())
    return cache_folder() / f"choices-{key.hexdigest()[:16]}.json"


def _of_all_ranks(outcomes: Outcomes, shard: Shard, device: torch.device) -> list[Outcomes]:
    text = torch.tensor([list(json.dumps(outcomes).encode())], dtype=torch.uint8, device=device)
    longest = int(shard.join(torch.tensor([[text.shape[1]]], device=device), shard.size).max())
    joined = shard.join(F.pad(text, (0, longest - text.shape[1]), value=ord(" ")), longest * shard.size)
    return [json.loads(bytes(row)) for row in joined.view(shard.size, -1).tolist()]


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
