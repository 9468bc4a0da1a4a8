"""Building a decoder with its weights."""

from collections.abc import Collection
from dataclasses import replace

import torch

from diffulex.contract.errors import UsageError, warn
from diffulex.kernels import Ops
from diffulex.kernels.formats import Kind
from diffulex.kernels.linear import multiplied
from diffulex.loading.checkpoint import Tensors, open_adapter, open_checkpoint
from diffulex.loading.lora import LoRA
from diffulex.loading.source import TensorSource, some_of
from diffulex.loading.weights import Weights
from diffulex.models.architecture import Architecture
from diffulex.models.decoder import Decoder
from diffulex.models.inspected import ModelInfo
from diffulex.models.shard import WHOLE, Shard


def load_model(
    info: ModelInfo,
    *,
    ops: Ops,
    device: torch.device | str,
    dtype: torch.dtype,
    merge_lora: bool = False,
    shard: Shard = WHOLE,
    quantization: Kind | None = None,
    quantize_activations: bool | None = None,
) -> Decoder:
    """Read this rank's share of the checkpoint and its adapter. A tensor that is missing or left over is an error."""
    source = _in_our_names(open_checkpoint(info.location), info.architecture)
    merge_lora = merge_lora and not info.has_draft_adapter
    lora = LoRA(info.adapter, open_adapter(info.adapter.location), source, info.architecture) if info.adapter else None
    adapted = lora.source if lora else source
    # An adapter that can't run beside a matrix has put a float one in its place.
    lost = dict.fromkeys(n for n, t in source.stored.items() if t.coded and not t.coded.format.is_float)
    coded = lost | {name: tensor.coded for name, tensor in adapted.stored.items() if tensor.coded}
    weights = Weights(adapted, torch.device(device), dtype, shard, lora, merge_lora, quantization, coded)
    model = Decoder(info.architecture, weights, ops).eval()
    if quantize_activations and not _round_activations(model, ("int8", "fp8")):
        raise UsageError(
            "quantize_activations needs weights in int8 or fp8. Set quantization too, or load such a checkpoint.",
            field="quantize_activations",
        )
    if quantize_activations is None and info.scheme and weights.device.type == "cuda":
        _round_activations(model, info.scheme.rounded)
    if weights.expanded and shard.rank == 0:
        size = sum(matrix.nbytes for matrix in weights.expanded.values()) * shard.size
        warn(
            f"Some quantised weights are expanded to floats, which take {size / 2**20:,.1f} MiB: "
            f"{some_of(weights.expanded)}. That happens to a router, to a matrix that an adapter must be merged into, "
            "to joined matrices whose formats differ, and where ranks would split a byte."
        )
    if lora:
        lora.check_all_used()
        model.merged = "pre_merge_lora is set" if merge_lora else lora.unswitchable()
    return model


def build_model(
    architecture: Architecture,
    source: TensorSource,
    *,
    ops: Ops,
    device: torch.device | str,
    dtype: torch.dtype,
    shard: Shard = WHOLE,
    merge_lora: bool = False,
    quantization: Kind | None = None,
) -> Decoder:
    """`load_model` for weights from anywhere."""
    weights = Weights(source, torch.device(device), dtype, shard, None, merge_lora, quantization)
    return Decoder(architecture, weights, ops).eval()


def _round_activations(model: Decoder, kinds: Collection[str]) -> bool:
    """In the layers' matrices of these kinds, if there are any. The head's rounding would go straight to the logits."""
    matrices = [matrix for matrix in multiplied(model.layers) if matrix.format.kind in kinds]
    for matrix in matrices:
        matrix.format = replace(matrix.format, eight_bit_inputs=True)
    return bool(matrices)


def _in_our_names(source: Tensors, architecture: Architecture) -> Tensors:
    """As transformers does, take a model that was saved without its head, or its tied matrix under either name."""
    embedding, head = f"{architecture.names.embedding}.weight", f"{architecture.names.head}.weight"
    outer, _, bare = embedding.partition(".")
    stored = {f"{outer}.{name}" if bare in source.names else name: each for name, each in source.stored.items()}
    if architecture.tied_head and embedding not in stored and head in stored:
        stored[embedding] = stored.pop(head)
    return Tensors(source.owner, stored)
