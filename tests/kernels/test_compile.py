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


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_and_none_spills(target):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_kernels.py")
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
    assert max(kernel["shared"] for kernel in kernels) <= 1024 * SHARED_KIB[int(target.split()[0])]
    assert [kernel for kernel in kernels if kernel["stack"]] == []
    assert not any(kernel["tf32"] for kernel in kernels)
    assert {kernel["name"] for kernel in kernels if kernel["mma"]} == {"_attend", "_grouped_product", "_product"}
