"""Quantised checkpoints, written and read back by compressed-tensors itself."""

import json

from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

from support.models import copy_tokenizer


def compress(tensors, config, folder, preset, ignore=(), **weights):
    """Fill folder / "quantized", and folder / "recovered" with the floats that the library reads from it."""
    model = nn.Module()
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and name.endswith(("_proj.weight", ".gate.weight")):
            *parents, leaf = name.removesuffix(".weight").split(".")
            module = model
            for parent in parents:
                if not hasattr(module, parent):
                    module.add_module(parent, nn.Module())
                module = getattr(module, parent)
            module.add_module(leaf, nn.Linear(*tensor.shape[::-1], bias=False, dtype=tensor.dtype))
            getattr(module, leaf).weight.data.copy_(tensor)
    others = {name: tensor for name, tensor in tensors.items() if name not in model.state_dict()}
    scheme = preset_name_to_scheme(preset, ["Linear"])
    for key, value in weights.items():
        setattr(scheme.weights, key, value)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module, module.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    quantized = save(others | model.state_dict(), config, folder / "quantized")
    compressor.update_config(str(quantized))
    compressor.decompress_model(model)
    recovered = {name: tensor for name, tensor in model.state_dict().items() if name.endswith(".weight")}
    return quantized, save(others | recovered, config, folder / "recovered")


def _calibrate(module, args):
    weight = module.weight.data
    outputs, inputs = weight.shape
    blocks = {"tensor": (outputs, inputs), "channel": (1, inputs), "block": args.block_structure}
    tall, wide = blocks.get(args.strategy, (1, args.group_size))
    tiles = F.pad(weight, (0, -inputs % wide, 0, -outputs % tall)).unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    whole = None
    if hasattr(module, "weight_global_scale"):
        whole = module.weight_global_scale.data.copy_(generate_gparam(weight.min()[None], weight.max()[None]))
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, whole)
    module.weight_scale.data.copy_(scale.view(module.weight_scale.shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero.view(module.weight_zero_point.shape))


def save(tensors, config, folder):
    folder.mkdir(parents=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    copy_tokenizer(folder)
    return folder
