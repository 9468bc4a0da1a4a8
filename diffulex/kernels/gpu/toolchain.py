"""Triton builds its launcher with the machine's C compiler, and says little when that fails."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def what_is_missing() -> str | None:
    """What Triton's build would not find, and how to install it. It looks where Triton does."""
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        return f"a C compiler, and CC is {named!r}, which is not a program. Unset CC, or point it at gcc"
    if not (named or shutil.which("gcc") or shutil.which("clang")):
        return "a C compiler. Install one (`apt install gcc libc6-dev`, or `dnf install gcc`), or name it in CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folder = Path(sysconfig.get_paths(scheme)["include"])
    if not (folder / "Python.h").exists():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        commands = f"`apt install {python}-dev`, or `dnf install {python}-devel`"
        return f"Python.h, which is not in {folder}. Install it ({commands})"
    return None
