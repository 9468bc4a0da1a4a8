"""What the commands change about logging. The loggers belong to the whole process, so each change is undone."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def borrowed_logger(name: str = "diffulex") -> Iterator[logging.Logger]:
    """A logger that gets its level, handlers, filters and propagation back afterwards."""
    logger = logging.getLogger(name)
    level, before = logger.level, (logger.handlers[:], logger.filters[:], logger.propagate)
    try:
        yield logger
    finally:
        logger.handlers, logger.filters, logger.propagate = before
        logger.setLevel(level)


@contextmanager
def failures_unlogged() -> Iterator[None]:
    """The engine logs each failed request. This is for a command that reports them itself."""
    with borrowed_logger() as logger:
        logger.addHandler(logging.NullHandler())
        yield
