import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import diffulex.kernels

pytestmark = pytest.mark.slow

TARGETS = os.environ.get("DIFFULEX_TEST_COMPILE", "90 --all").split(",")
"""Arguments for compile_kernels.py. CI names more, and runs them with the Tritons that PyTorch's CUDA builds pin."""
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
"""The shared memory that one program may use, by compute capability."""
INSTRUCTIONS = {
    "int8": 6.3,
    "fp8": 4.6,
    "int4": 5.2,
    "int4 by 128 with zero points": 5.2,
    "int8, rounded": 1.0,
    "fp8, rounded": 1.0,
}
"""The most for each weight in the inner loop of a product with 32 rows, on sm_90. docs/gpu.md says why."""


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_within_its_budgets(target):
    triton = pytest.importorskip("triton")
    script, capability = Path(__file__).with_name("compile_kernels.py"), int(target.split()[0])
    run = subprocess.run(
        [sys.executable, script, *target.split()],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    kernels = [json.loads(line) for line in run.stdout.splitlines()]

    sources = (Path(diffulex.kernels.__file__).parent / "gpu").glob("*.py")
    launched = {name for path in sources for name in re.findall(r"^ +(_\w+)\[", path.read_text(), re.MULTILINE)}
    assert {kernel["name"] for kernel in kernels} == launched
    assert max(kernel["shared"] for kernel in kernels) <= 1024 * SHARED_KIB[capability]
    assert [kernel for kernel in kernels if kernel["stack"]] == []
    assert not any(kernel["tf32"] for kernel in kernels)
    assert {kernel["name"] for kernel in kernels if kernel["mma"]} == {"_attend", "_grouped_product", "_product"}
    if capability == 90:
        # The counts are those of the Tritons that a GPU user gets. A later one may spend a little more on addresses.
        check_instructions(kernels, slack=0 if triton.__version__.startswith(("3.6.", "3.7.")) else 0.15)


def check_instructions(kernels, slack):
    for kernel in kernels:
        if kernel["name"] == "_attend" and kernel["KEYS"] == 64:
            assert len(kernel["loops"]) == 2 and kernel["loops"][0] <= 400, kernel  # the one without masks
    products = [kernel for kernel in kernels if kernel.get("case")]
    assert len(products) == len(INSTRUCTIONS) + 3  # experts share the loop, so three formats stand for them
    for kernel in products:
        [loop], opcodes = kernel["loops"], " ".join(kernel["opcodes"])
        each = loop * kernel["threads"] / (kernel["HEIGHT"] * kernel["DEPTH"])
        assert round(each, 1) <= INSTRUCTIONS[kernel["case"]] + slack, kernel
        assert "GMMA" in opcodes and not re.search(r"I2F|FTZ", opcodes), kernel  # FTZ would zero integers
        # A group's scales and zero points pass through shared memory. A thread's weights would take eight stores.
        assert kernel["stores"] <= 3 * (kernel["KIND"] == "int4"), kernel
        assert ("E4M3" in opcodes) == (kernel["KIND"] == "fp8"), kernel
