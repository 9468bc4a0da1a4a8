"""Compiles every kernel for a GPU that needn't be present, through the ops' own launches, and prints JSON lines.

python compile_kernels.py 90
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from diffulex.kernels import AttentionShape, Experts, Format, HeadNorms, Linear, Matrix, Pool
from diffulex.kernels.gpu import TritonOps
from diffulex.kernels.selfcheck import random_batch
from diffulex.sampling import Settings


class AbsentGPU:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def usage(cubin):
    """A thread's registers, and the bytes of its stack, to which they spill."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return dict(zip(("registers", "stack"), map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups()), strict=True))


def compile_instead_of_launching(capability):
    triton.runtime.driver.set_active(AbsentGPU(capability))
    launch = triton.JITFunction.run

    def run(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        ptx = kernel.asm["ptx"]
        report = {"name": kernel.name, "shared": kernel.metadata.shared, "tf32": ".tf32" in ptx, "mma": "mma" in ptx}
        print(json.dumps(report | usage(kernel.asm["cubin"])), flush=True)
        return kernel

    triton.JITFunction.run = run


def attend(ops, dtype, span, values=True, kv_dtype="auto", **sizes):
    shape = AttentionShape(scale=1.0, **sizes)
    batch, pages = random_batch([span], 32, torch.Generator())
    attention = ops.attention(batch, Pool([shape], pages, 32, dtype, torch.device("cpu"), kv_dtype))
    qkv = torch.zeros(len(batch.ids), (shape.heads + (1 + values) * shape.kv_heads) * shape.head_dim, dtype=dtype)
    gains = torch.ones(shape.head_dim, dtype=dtype)
    norms = None if shape.heads == 28 else HeadNorms(eps=1e-6, q_weight=gains, k_weight=gains, values=not values)
    rotation = ops.rotation(batch.positions, torch.ones(shape.head_dim // 2))
    attention.read(0, attention.write(0, qkv, rotation, norms))


def route(ops, dtype, rows, activation, format=None):
    with torch.device("meta"):
        format = format or Format.of(dtype)
        experts = Experts(Matrix(1024, 2048, format, experts=256), Matrix(2048, 512, format, experts=256), activation)
        ops.experts(torch.zeros(rows, 2048, dtype=dtype), experts, torch.zeros(rows, 8).long(), torch.zeros(rows, 8))


def multiply(ops, dtype, rows, format):
    with torch.device("meta"):
        ops.pack(layer := Linear(Matrix(4096, 2816, format), torch.zeros(4096, dtype=dtype)))
        layer(torch.zeros(rows, 2816, dtype=dtype))


def main():
    compile_instead_of_launching(int(sys.argv[1]))
    ops = TritonOps()
    x = torch.zeros(2, 4096, dtype=torch.bfloat16)
    ops.add_norm(x, x, x[0], 1e-6)
    ops.norm(x.float(), None, 1e-6)
    ops.act_mul(x, "silu")
    settings = torch.zeros(2, len(Settings._fields), dtype=torch.int32)
    ops.sample(torch.zeros(2, 151936, dtype=torch.bfloat16), 151669, settings, 0)
    ops.sample(torch.zeros(2, 262144), 262144, settings, 2)
    attend(ops, torch.bfloat16, (1024, 1056), heads=28, kv_heads=4, head_dim=128)
    attend(ops, torch.float16, (0, 32), heads=16, kv_heads=8, head_dim=256, window=1024)
    attend(ops, torch.bfloat16, (0, 32), values=False, heads=16, kv_heads=2, head_dim=512)
    attend(ops, torch.float32, (0, 32), values=False, heads=16, kv_heads=2, head_dim=512)
    attend(ops, torch.float32, (0, 32), heads=9, kv_heads=3, head_dim=64)
    route(ops, torch.bfloat16, 32, "silu")
    route(ops, torch.bfloat16, 1024, "gelu_tanh")
    route(ops, torch.float32, 32, "silu")
    attend(ops, torch.bfloat16, (1024, 1056), kv_dtype="int8", heads=28, kv_heads=4, head_dim=128)
    multiply(ops, torch.bfloat16, 32, Format("int8"))
    multiply(ops, torch.bfloat16, 1024, Format("fp8", 128))
    multiply(ops, torch.float16, 32, Format("fp4", 16))
    route(ops, torch.bfloat16, 32, "silu", Format("int4", 32, True, torch.bfloat16))


if __name__ == "__main__":
    main()
