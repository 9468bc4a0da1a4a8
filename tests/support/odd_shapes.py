"""The C kernels against their twins, in every format, on shapes that fill no vector, panel or block.

As a program it builds them with AddressSanitizer, for each target that it is given.
"""

import sys

import torch

from diffulex import Diffulex, SamplingParams
from diffulex.kernels import AttentionShape, Format, cpu
from diffulex.kernels.cpu import library
from diffulex.kernels.selfcheck import Comparison

FORMATS = [
    Format("bfloat16"),
    Format("int8"),
    Format("int8", rounds_inputs=True),
    Format("int8", 20, zero_points=True, scale_dtype=torch.float16),
    Format("fp8"),
    Format("fp8", 4, scale_dtype=torch.bfloat16),
    Format("int4", 8, scale_dtype=torch.bfloat16),
    Format("int4", 40, zero_points=True),
    Format("fp4", 8),
]


def check(ops):
    for dtype in library.DTYPES:
        twins = Comparison(ops, torch.device("cpu"), dtype)
        for format in (Format("float32"), *FORMATS):
            step = format.group or 1
            for rows, inputs, outputs in ((0, 1, 1), (1, 1, 1), (9, 67, 33), (35, 555, 75), (197, 130, 17)):
                twins.linear(rows, -(-inputs // step) * step, outputs, format=format)
            twins.experts(110, 40, 80, 3, 2, "silu", (format, format))
        twins.experts(330, 24, 9, 3, 2, "gelu_tanh")
        for rows, width in ((0, 5), (1, 3), (19, 1077)):
            twins.norms(rows, width)
            twins.act_mul(rows, width)
        for heads, kv_heads, head_dim, window in ((7, 1, 26, None), (2, 2, 6, 50), (34, 1, 2, None)):
            shape = AttentionShape(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=0.3, window=window)
            for kv_dtype in ("auto", "int8"):
                twins.attention(shape, [(0, 1), (3, 41), (200, 203)], 7, branching=bool(window), kv_dtype=kv_dtype)


def decode(ops):
    """Fused layers, the int8 pool and the sampler."""
    cpu.native_ops = lambda _: ops
    for options in ({}, {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "int8"}):
        with Diffulex("demo", device="cpu", kernels="c", page_size=3, max_num_batched_tokens=77, **options) as llm:
            outputs = llm.generate([[5], [6] * 83], SamplingParams(0.7, 5, top_p=0.9), use_tqdm=False)
        assert not any(output.error for output in outputs)


if __name__ == "__main__":
    library._COMMAND += ("-O0", "-fsanitize=address")
    torch.set_num_threads(2)
    for target in sys.argv[1:]:
        check(ops := cpu.COps(library.Library(target)))
        decode(ops)
