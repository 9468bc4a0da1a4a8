"""How a user's mistakes are reported."""

import difflib
import warnings
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause."""


class StrategyError(RuntimeError):
    """A strategy broke its contract with the engine."""


class WorkerError(RuntimeError):
    """Another process of the engine has died or failed."""


class DiffulexWarning(UserWarning):
    """Something that runs, but may not be what the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, DiffulexWarning, stacklevel=3)


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that isn't among `valid`, with the nearest one if it looks like a typo."""
    choices = sorted(valid)
    if close := difflib.get_close_matches(str(name), choices, n=1):
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {close[0]!r}?")
    return UsageError(f"Unknown {kind} {name!r}. Valid choices: {', '.join(choices) or 'none'}.")
