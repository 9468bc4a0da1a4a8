"""Short messages for the failures that aren't bugs, where a traceback tells the user nothing."""

import errno
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from diffulex.console.logs import borrowed_logger
from diffulex.console.terminal import printable
from diffulex.contract.errors import DiffulexWarning, UsageError, WorkerError

_OF_STORAGE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE)


def cause_of(error: BaseException) -> str | None:
    """One line for a full disk, a read-only folder, a dead worker or a full GPU. None for anything else."""
    torch = sys.modules.get("torch")  # a command that hasn't loaded it shouldn't have to
    if isinstance(error, WorkerError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return printable(" ".join(str(error).split()).removesuffix(".") + ".")
    if isinstance(error, OSError) and error.errno in _OF_STORAGE:
        return printable(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    return None


def run_command(command: Callable[[], int]) -> int:
    """Run a command so that a mistake (exit status 2), a mishap (1) and a warning are each a short message."""
    with borrowed_logger() as logger, warnings.catch_warnings():
        logger.addFilter(_made_printable)
        show_other = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, DiffulexWarning):
                print(f"warning: {printable(message)}", file=sys.stderr)
            else:
                show_other(printable(message), category, *rest, **named)

        warnings.showwarning = show
        try:
            return command()
        except UsageError as error:
            print(f"error: {printable(error)}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if (cause := cause_of(error)) is None:
                raise
            print(f"error: {cause}", file=sys.stderr)
            return 1


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True
