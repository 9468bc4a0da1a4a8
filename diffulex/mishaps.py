"""Failures that are neither a mistake nor a bug, for which a traceback tells the user nothing."""

import errno

from diffulex.errors import WorkerError
from diffulex.terminal import printable

_OF_STORAGE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE)


def cause_of(error: BaseException) -> str | None:
    """One line for a full disk, a read-only folder or a dead worker. None for anything else."""
    if isinstance(error, WorkerError):
        return printable(" ".join(str(error).split()).removesuffix(".") + ".")
    if isinstance(error, OSError) and error.errno in _OF_STORAGE:
        return printable(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    return None
