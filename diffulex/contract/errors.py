"""How a user's mistakes are reported."""

import difflib
import warnings
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause, and `field` the option or argument at fault."""

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        self.field = field
        """None if no single one is at fault."""


class UnfitStrategyError(UsageError):
    """A strategy can't run a model, whatever its options. `why` gives the model and the reason."""

    def __init__(self, *args: object, why: str = "") -> None:
        super().__init__(*args)
        self.why = why


class StrategyError(RuntimeError):
    """A strategy broke its contract with the engine."""


class WorkerError(RuntimeError):
    """Another process of the engine has died or failed."""


class DiffulexWarning(UserWarning):
    """Something that runs, but may not be what the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, DiffulexWarning, stacklevel=3)


def nearest(name: object, valid: Iterable[str]) -> str | None:
    """What was meant, if `name` looks like a typo."""
    return next(iter(difflib.get_close_matches(str(name), list(valid), n=1)), None)


def advice(name: object, valid: Iterable[str]) -> str:
    choices = sorted(valid)
    close = nearest(name, choices)
    return f"Valid choices: {', '.join(choices) or 'none'}." if close is None else f"Did you mean {close!r}?"


def unknown(kind: str, name: object, valid: Iterable[str], field: str | None = None) -> UsageError:
    """The error for a name that isn't among `valid`. It is a key, unless `field` says whose value it is."""
    return UsageError(f"Unknown {kind} {name!r}. {advice(name, valid)}", field=field or str(name))
