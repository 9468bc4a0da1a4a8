"""Failures that are neither a mistake nor a bug, for which a traceback tells the user nothing."""

import errno
import sys

from diffulex.errors import WorkerError
from diffulex.terminal import printable

_OF_STORAGE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE)


def cause_of(error: BaseException) -> str | None:
    """One line for a full disk, a read-only folder, a dead worker or a full GPU. None for anything else."""
    torch = sys.modules.get("torch")  # a command that hasn't loaded it shouldn't have to
    if isinstance(error, WorkerError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return printable(" ".join(str(error).split()).removesuffix(".") + ".")
    if isinstance(error, OSError) and error.errno in _OF_STORAGE:
        return printable(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    return None
