"""Compiles the C kernels on first use, and calls them."""

import array
import contextlib
import ctypes
import functools
import hashlib
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from diffulex.contract.errors import UsageError, warn

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_BF16 = (*_AVX512, "-mavx512vnni", "-mavx512bf16")
TARGETS = {
    "AVX2": (8, _AVX2),
    "AVX2_VNNI": (8, (*_AVX2, "-mavxvnni")),
    "AVX512_CORE": (16, _AVX512),
    "AVX512_CORE_VNNI": (16, (*_AVX512, "-mavx512vnni")),
    "AVX512_CORE_BF16": (16, _BF16),
    "AVX512_CORE_AMX": (16, (*_BF16, "-mamx-tile", "-mamx-bf16", "-mamx-int8")),
}
"""By oneDNN's name for a set of instructions, slowest first: the floats in a vector, and the compiler's flags."""

KINDS = ("float32", "bfloat16", "float16", "int8", "fp8", "int4", "fp4")
"""In the order of types.h."""
DTYPES = {torch.float32: 0, torch.bfloat16: 1}
"""Those that activations may have."""

_GELU = math.sqrt(8 / math.pi)
SIGMOID_OF = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU, 0.044715 * _GELU)}
"""An activation's coefficients, for `act_mul`."""

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18

# With GCC's OpenMP the kernels run on PyTorch's own threads, where another runtime's would compete with them.
_COMMAND = ("gcc", "-O3", "-fno-trapping-math", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")


def why_not() -> str | None:
    """What keeps this machine from running the kernels, if anything."""
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "Linux on a CPU with AVX2"
    return None if shutil.which(_COMMAND[0]) else "gcc on the PATH"


@functools.cache
def can_run(target: str) -> bool:
    """Whether the CPU has its instructions, and Linux lets this process use them."""
    line = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags"))
    features = line.replace("_", "").split()
    if not all(flag[2:].replace("-", "") in features for flag in TARGETS[target][1]):
        return False
    return "AMX" not in target or ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0


def targets() -> list[str]:
    """Those to use here, fastest first. The variables that limit PyTorch's instructions limit ours too."""
    names, limit = list(TARGETS), os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        names = [name for name in names if name.startswith("AVX2")]
    if limit in names:
        names = names[: names.index(limit) + 1]
    # Intel's vector instruction for bfloat16 is slower than widening to float32. AMD's is twice as fast.
    if "AVX512_CORE_BF16" in names and "GenuineIntel" in Path("/proc/cpuinfo").read_text():
        names.remove("AVX512_CORE_BF16")
    return [name for name in reversed(names) if name == "AVX2" or can_run(name)]


def best_library() -> "Library":
    """For the fastest target that this compiler knows."""
    *newer, oldest = wanted = targets()
    library = None
    for target in newer:
        with contextlib.suppress(UsageError):
            library = Library(target)
            break
    library = library or Library(oldest)
    if library.target != wanted[0]:
        warn(f"gcc can't build the C kernels for {wanted[0]}, so they use {library.target}. GCC 11 and later can.")
    return library


class Library:
    def __init__(self, target: str, lanes: int | None = None) -> None:
        """GCC makes wide vectors of narrow ones, so with `lanes` AVX2 can run AVX-512's layout."""
        lanes, flags = lanes or TARGETS[target][0], TARGETS[target][1]
        self.target = target
        self.width = 2 * lanes
        """Of a panel of weights, and of a tile of queries."""
        self._functions: dict[str, Callable[..., int]] = {}
        try:
            built = _build([*_COMMAND, *flags, f"-mprefer-vector-width={32 * lanes}", f"-DLANES={lanes}"])
            self._library = ctypes.CDLL(str(built))
        except OSError as error:
            raise UsageError(
                f"The C kernels can't be built or loaded: {error}. XDG_CACHE_HOME says where they go."
            ) from None

    def call(self, name: str, *arguments: Tensor | bytes | float | None) -> int:
        """Tensors go as pointers, and must be as the kernel expects: contiguous, and of the dtype that it reads."""
        if (function := self._functions.get(name)) is None:
            declared = self._library[name]
            declared.argtypes = [ctypes.c_float if type(each) is float else ctypes.c_void_p for each in (0, *arguments)]
            function = self._functions[name] = declared
        given = [_address(each) if isinstance(each, Tensor) else each for each in arguments]
        return function(torch.get_num_threads(), *given)


def pointers(*tensors: Tensor | None) -> bytes:
    """Fields of a C struct, which the tensors must outlive."""
    return array.array("Q", [0 if tensor is None else _address(tensor) for tensor in tensors]).tobytes()


def longs(*numbers: int) -> bytes:
    return array.array("q", numbers).tobytes()


def doubles(*numbers: float) -> bytes:
    return array.array("d", numbers).tobytes()


def check_memory(failed: int) -> None:
    if failed:
        raise MemoryError("A C kernel found no memory for its rows.")


def _address(tensor: Tensor) -> int:
    if not tensor.is_contiguous():
        raise TypeError(f"A C kernel can't read a tensor with strides {tensor.stride()}.")
    return tensor.data_ptr()


def type_of(first: Tensor, *others: Tensor | None) -> int:
    """The kernels' number for the dtype that these tensors share."""
    dtype = first.dtype
    for other in others:
        if other is not None and other.dtype != dtype:
            raise TypeError(f"A C kernel can't mix {dtype} with {other.dtype}.")
    if dtype not in DTYPES:
        raise TypeError(f"A C kernel can't compute in {dtype}.")
    return DTYPES[dtype]


def _build(command: list[str]) -> Path:
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    compiler = os.stat(shutil.which(command[0]) or command[0])
    recipe = repr([command, compiler.st_size, compiler.st_mtime, *map(Path.read_bytes, sources)])
    key = hashlib.sha256(recipe.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "diffulex")
    if not (built := cache / f"kernels-{key}.so").exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Several processes may build at once. Each moves a whole file into place.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            draft, units = Path(folder, built.name), [path for path in sources if path.suffix == ".c"]
            run = subprocess.run([*command, *units, "-o", draft], capture_output=True, text=True, errors="replace")
            if run.returncode:
                raise UsageError(f"The C kernels can't be built. gcc says:\n{run.stderr.strip()[-1000:]}")
            draft.replace(built)
    return built
