import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import diffulex.kernels

pytestmark = pytest.mark.slow

SHARED_MEMORY = 99 * 1024
"""What one block may use on sm_86 and sm_89. sm_80 and sm_90 allow more."""


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_kernels.py")
    run = subprocess.run(
        [sys.executable, script, str(capability)],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    kernels = [json.loads(line) for line in run.stdout.splitlines()]

    sources = (Path(diffulex.kernels.__file__).parent / "gpu").glob("*.py")
    launched = {name for path in sources for name in re.findall(r"^ +(_\w+)\[", path.read_text(), re.MULTILINE)}
    assert {kernel["name"] for kernel in kernels} == launched
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY
    assert {kernel["stack"] for kernel in kernels if kernel["name"] == "_sample"} == {0}
    assert not any(kernel["tf32"] for kernel in kernels)
    assert {kernel["name"] for kernel in kernels if kernel["mma"]} == {"_attend", "_grouped_product", "_product"}
