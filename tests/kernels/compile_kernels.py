"""Compiles every kernel for a GPU that needn't be present, through the ops' own launches, and prints JSON lines.

python compile_kernels.py 90 [--all]

The shapes are the published models', in bfloat16. `--all` adds the other dtypes and formats.
"""

import json
import re
import subprocess
import sys
import tempfile
import time

import torch
import triton
from triton.backends.compiler import GPUTarget

from diffulex.kernels import AttentionShape, Experts, Format, HeadNorms, Linear, Matrix, Pool, Routing
from diffulex.kernels.gpu import TritonOps
from diffulex.kernels.gpu.card import Card
from diffulex.kernels.sampling import Settings
from diffulex.kernels.selfcheck import random_batch

SDAR, DREAM, GEMMA_SLIDING, GEMMA_FULL = (32, 8, 128), (28, 4, 128), (16, 8, 256), (16, 2, 512)
"""Heads, K/V heads and their size."""
LLADA2_EXPERTS, GEMMA_EXPERTS = (2048, 512, 256), (2816, 704, 128)
"""The hidden size, an expert's width, and their number."""
COUNTED = ("_product", "_grouped_product", "_attend")
FORMATS = {
    "int8": Format("int8"),
    "fp8": Format("fp8"),
    "int4": Format("int4", 32, False, torch.bfloat16),
    "int4 by 128 with zero points": Format("int4", 128, True, torch.float16),
    "int8, rounded": Format("int8", eight_bit_inputs=True),
    "fp8, rounded": Format("fp8", eight_bit_inputs=True),
}
"""Those whose instructions are counted."""
CASE = [None]
"""The name of the format that is being compiled."""


class AbsentGPU:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def dump(cubin, flag):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def usage(cubin):
    """A thread's registers, and the bytes of its stack, to which they spill."""
    found = re.search(r"REG:(\d+) STACK:(\d+)", dump(cubin, "-res-usage"))
    return dict(zip(("registers", "stack"), map(int, found.groups()), strict=True))


def inner_loops(cubin):
    """The instructions of each innermost loop that has a matrix product, in the order of the code."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) *;", dump(cubin, "-sass"))}
    jumps = [(int(to[1], 16), at) for at, text in code.items() if (to := re.search(r"BRA.* 0x(\w+)", text))]
    loops = {(to, at): [code[each] for each in range(to, at + 1, 16)] for to, at in jumps if to < at}
    loops = {ends: body for ends, body in loops.items() if any("MMA" in text for text in body)}
    return [body for (to, at), body in loops.items() if not any(to <= a and b < at for a, b in loops)]


def compile_instead_of_launching(capability):
    triton.runtime.driver.set_active(AbsentGPU(capability))
    launch, seen = triton.JITFunction.run, set()

    def run(self, *args, grid, warmup, **options):
        began = time.process_time()
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        if kernel.hash in seen:
            return kernel
        seen.add(kernel.hash)
        ptx = kernel.asm["ptx"]
        report = {"name": kernel.name, "shared": kernel.metadata.shared, "tf32": ".tf32" in ptx, "mma": "mma" in ptx}
        report |= {key: value for key, value in options.items() if key.isupper()}
        if kernel.name in COUNTED and capability == 90:
            loops = inner_loops(kernel.asm["cubin"])
            report["loops"] = [len(body) for body in loops]
            report["opcodes"] = sorted({re.sub(r"^@\S+ ", "", text).split()[0] for body in loops for text in body})
            report["stores"] = sum(bool(re.search(r"\bSTS", text)) for body in loops for text in body)
            report |= {
                "threads": 32 * kernel.metadata.num_warps,
                "case": CASE[0] if options.get("KIND") != "bfloat16" else None,
            }
        report["seconds"] = round(time.process_time() - began, 1)
        print(json.dumps(report | usage(kernel.asm["cubin"])), flush=True)
        return kernel

    triton.JITFunction.run = run


def attend(ops, dtype, span, heads, window=None, page_size=32, kv_dtype="auto", captured=True, write=True):
    """Head counts are run-time values to the attention kernel, so one binary serves all models of a head size."""
    shape = AttentionShape(scale=1.0, window=window, heads=heads[0], kv_heads=heads[1], head_dim=heads[2])
    batch, pages = random_batch([span], page_size, torch.Generator())
    if captured:
        batch.blind, batch.mixed = batch.anchors, torch.zeros(1, page_size, dtype=torch.int64)
    attention = ops.attention(batch, Pool([shape], pages, page_size, dtype, torch.device("cpu"), kv_dtype))
    queries, values = torch.zeros(len(batch.ids), shape.heads, shape.head_dim, dtype=dtype), shape.head_dim < 512
    if write:
        qkv = torch.zeros(len(batch.ids), (shape.heads + (1 + values) * shape.kv_heads) * shape.head_dim, dtype=dtype)
        gains = torch.ones(shape.head_dim, dtype=dtype)
        norms = None if shape.heads == 28 else HeadNorms(eps=1e-6, q_weight=gains, k_weight=gains, values=not values)
        attention.write(0, qkv, ops.rotation(batch.positions, torch.ones(shape.head_dim // 2)), norms)
    attention.read(0, queries)


def route(ops, dtype, rows, activation, sizes, format=None, shared=False):
    (hidden, width, count), plain = sizes, Format.of(dtype)
    with torch.device("meta"):
        gate_up = Matrix(2 * width, hidden, format or plain, experts=count)
        down = Matrix(hidden, width, plain, experts=count)
        x, weights = torch.zeros(rows, hidden, dtype=dtype), torch.zeros(rows, 8)
        beside = Matrix(2 * width, hidden, gate_up.format), Matrix(hidden, width, plain)
        ops.experts(x, Experts(gate_up, down, activation), weights.long(), weights, beside if shared else None)


def multiply(ops, dtype, rows, format):
    with torch.device("meta"):
        ops.pack(layer := Linear(Matrix(4096, 4096, format), torch.zeros(4096, dtype=dtype)))
        layer(torch.zeros(rows, 4096, dtype=dtype))


def main():
    compile_instead_of_launching(int(sys.argv[1]))
    ops, half = TritonOps(Card(int(sys.argv[1]))), torch.bfloat16
    x = torch.zeros(2, 4096, dtype=half)
    ops.add_norm(x, x, x[0], 1e-6)
    ops.act_mul(torch.zeros(2, 2 * 12288, dtype=half), "silu")
    settings = torch.zeros(2, len(Settings._fields), dtype=torch.int32)
    ops.sample(torch.zeros(2, 151936, dtype=half), 151669, settings, 0)
    split, whole = (1024, 1056), (0, 32)
    attend(ops, half, split, SDAR)
    attend(ops, half, whole, SDAR, captured=False)
    attend(ops, half, split, GEMMA_SLIDING, window=1024)
    attend(ops, half, whole, GEMMA_FULL)
    ops.pack(router := Linear(Matrix(256, 2048, Format("float32"))))
    ops.product_in_float32(torch.zeros(32, 2048, dtype=half), router.weight)
    ops.route(torch.zeros(32, 256), Routing(8, True, True, 2.5, groups=(8, 4)), torch.zeros(256))
    route(ops, half, 1024, "gelu_tanh", GEMMA_EXPERTS)
    multiply(ops, half, 1024, Format("fp8", 128, eight_bit_inputs=True))
    for CASE[0], format in FORMATS.items():
        multiply(ops, half, 32, format)
        if ops.card.capability == 90 and CASE[0] in ("int8", "int4", "fp8, rounded"):
            # So wide that the compiler doesn't unroll the loop whole.
            route(ops, half, 32, "silu", (16384, 512, 64), format, shared=True)
    CASE[0] = None
    if "--all" in sys.argv:
        ops.route(torch.zeros(32, 256), Routing(8, True, True, 2.5, blocks=(32, 48)), torch.zeros(256))
        ops.route(torch.zeros(32, 128, dtype=half), Routing(8, normalize=True), None, torch.zeros(128))
        attend(ops, half, whole, SDAR)
        attend(ops, half, split, DREAM, kv_dtype="int8")
        route(ops, half, 32, "silu", LLADA2_EXPERTS, shared=True)
        multiply(ops, half, 1024, Format("int8"))
        ops.norm(x.float(), None, 1e-6)
        ops.sample(torch.zeros(2, 262144), 262144, settings, 2)
        attend(ops, torch.float16, whole, GEMMA_SLIDING, window=1024, write=False)
        attend(ops, half, split, GEMMA_FULL)
        attend(ops, torch.float32, whole, GEMMA_FULL, write=False)
        attend(ops, torch.float32, whole, SDAR)
        route(ops, torch.float32, 32, "silu", LLADA2_EXPERTS)
        multiply(ops, torch.float16, 32, Format("fp4", 16))


if __name__ == "__main__":
    main()
