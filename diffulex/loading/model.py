"""Building a decoder with its weights."""

import torch

from diffulex.kernels import Ops
from diffulex.kernels.formats import Kind
from diffulex.loading.checkpoint import open_checkpoint
from diffulex.loading.lora import LoRA
from diffulex.models.architecture import Architecture
from diffulex.models.decoder import Decoder
from diffulex.models.info import ModelInfo
from diffulex.models.shard import WHOLE, Shard
from diffulex.models.source import Adapter, TensorSource
from diffulex.models.weights import Weights


def load_model(
    info: ModelInfo,
    *,
    ops: Ops,
    device: torch.device | str,
    dtype: torch.dtype,
    merge_lora: bool = False,
    shard: Shard = WHOLE,
    quantization: Kind | None = None,
) -> Decoder:
    """Read this rank's share of the checkpoint and its adapter. A tensor that is missing or left over is an error."""
    source = open_checkpoint(info.location)
    lora = LoRA(info.adapter, source, info.architecture) if info.adapter else None
    model = build_model(
        info.architecture,
        lora.source if lora else source,
        ops=ops,
        device=device,
        dtype=dtype,
        adapter=lora,
        merge_lora=merge_lora,
        shard=shard,
        quantization=quantization,
    )
    if lora:
        lora.check_all_used()
    return model


def build_model(
    architecture: Architecture,
    source: TensorSource,
    *,
    ops: Ops,
    device: torch.device | str,
    dtype: torch.dtype,
    adapter: Adapter | None = None,
    merge_lora: bool = False,
    shard: Shard = WHOLE,
    quantization: Kind | None = None,
) -> Decoder:
    """`load_model` for weights from anywhere."""
    weights = Weights(source, torch.device(device), dtype, shard, adapter, merge_lora, quantization)
    return Decoder(architecture, weights, ops).eval()
