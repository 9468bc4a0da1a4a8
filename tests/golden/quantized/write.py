"""Writes the files beside it with each format's own library, which must be on PYTHONPATH. The tests don't run it.

A file has one layer's quantised tensors. Under each module's `probed` it has the library's own reading of them, times
`probe`. The metadata has the config. AutoGPTQ's algorithm chooses the groups for all but AWQ.
"""

import importlib.metadata
import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

# These packages import every model that they know, which takes a transformers of their own time.
for package in ("auto_gptq", "awq", "awq.modules.linear", "gptqmodel", "gptqmodel.models"):
    top, *inner = package.split(".")
    folder = sys.modules[top].__path__[0] if inner else importlib.util.find_spec(top).submodule_search_locations[0]
    sys.modules[package] = types.ModuleType(package)
    vars(sys.modules[package]).update(__path__=[str(Path(folder, *inner))], DEBUG_ON=False)
torch.cuda.synchronize = lambda: None

SHAPES = {f"self_attn.{name}_proj": (32 if name in "kv" else 64, 64) for name in "qkvo"} | {
    f"mlp.experts.{expert}.{name}_proj": (64, 96) if name == "down" else (96, 64)
    for expert in range(2)
    for name in ("gate", "up", "down")
}


def calibrated(linear, seed, bits, sym, ordered):
    from auto_gptq.quantization import GPTQ

    generator, algorithm = torch.Generator().manual_seed(seed), GPTQ(linear)
    algorithm.quantizer.configure(bits, perchannel=True, sym=sym)
    algorithm.add_batch(torch.randn(256, linear.in_features, generator=generator), None)
    return algorithm.fasterquant(group_size=32, actorder=ordered)


def autogptq(linear, seed):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    packed = QuantLinear(4, 32, linear.in_features, linear.out_features, bias=False)
    scales, zeros, groups = calibrated(linear, seed, 4, True, True)
    packed.pack(linear.half(), scales, zeros, groups)
    tensors, packed.scales = packed.state_dict(), packed.scales.float()
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": True}
    return tensors, packed(torch.eye(linear.in_features)).T, config


def gptqmodel(linear, seed, bits=4, format="gptq", ordered=True):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    linear.weight.data[::9].abs_()  # so that some zero points are 0
    scales, zeros, groups = calibrated(linear, seed, bits, False, ordered)
    packed = TorchLinear(bits, 32, False, ordered, linear.in_features, linear.out_features)
    packed.pack_original(linear.half(), scales, zeros, groups)
    packed.post_init()
    narrow, packed.scales = packed.scales, packed.scales.float()
    weight, packed.scales = packed.dequantize_weight().T, narrow
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, types.SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    config = {"quant_method": "gptq", "checkpoint_format": format, "bits": bits, "group_size": 32}
    return packed.state_dict(), weight, config | {"desc_act": ordered, "sym": False}


def autoawq(linear, seed):
    from auto_gptq.quantization import Quantizer
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    rounding, groups = Quantizer(), linear.weight.data.view(-1, 32)
    rounding.configure(4, perchannel=True, sym=False)
    rounding.find_params(groups, weight=True)
    groups.copy_(rounding.quantize(groups))
    scales, zeros = (each.view(linear.out_features, -1).T for each in (rounding.scale, rounding.zero))
    packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales, zeros=zeros)
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    return packed.state_dict(), weight, config


def compressed_tensors(linear, seed):
    from compressed_tensors.compressors.quantized_compressors.pack_quantized import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    scales, _, groups = calibrated(linear, seed + linear.out_features, 4, True, True)  # q gets another order than k
    compressor, args = PackedQuantizationCompressor(), QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    tensors = compressor.compress_weight(linear.weight.data, scales, args, g_idx=groups)
    tensors |= {"weight_scale": scales, "weight_g_idx": groups}
    group = {"targets": ["Linear"], "weights": args.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}
    return tensors, compressor.decompress_weight(tensors, args), config


def write(name, library, quantise, **settings):
    torch.manual_seed(0)
    file = {"probe": torch.randn(96, 2)}
    for path, (outputs, inputs) in SHAPES.items():
        linear = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        linear.weight.normal_(std=0.125)
        seen = path.replace("gate", "up").replace("q_proj", "v_proj").replace("k_proj", "v_proj")
        tensors, weight, config = quantise(linear, list(SHAPES).index(seen), **settings)
        tensors |= {"probed": weight.float() @ file["probe"][:inputs]}
        file |= {f"model.layers.0.{path}.{part}": each.contiguous() for part, each in tensors.items()}
    metadata = {"quantization_config": json.dumps(config), library: importlib.metadata.version(library)}
    save_file(file, Path(__file__).with_name(f"{name}.safetensors"), metadata)


write("autogptq", "auto_gptq", autogptq)
write("autoawq", "autoawq", autoawq)
write("compressed-tensors", "compressed-tensors", compressed_tensors)
write("gptqmodel", "gptqmodel", gptqmodel)
write("gptqmodel-v2-int8", "gptqmodel", gptqmodel, bits=8, format="gptq_v2", ordered=False)
