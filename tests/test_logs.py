"""A program that runs a command keeps its own logging."""

import logging
import socket

import pytest

from diffulex.cli import main
from diffulex.console.logs import borrowed_logger


@pytest.mark.parametrize(
    "words, status",
    [
        (["serve", "demo", "--log-level", "error", "--port", "TAKEN"], 2),
        (["check", "block", "--block-size", "0"], 2),
        (["generate", "hi", "--max-tokens", "1"], 0),
    ],
)
def test_a_programs_own_handler_hears_the_same_after_a_command(words, status, capsys):
    heard, handler = [], logging.Handler()
    handler.emit = lambda record: heard.append((record.msg, record.args))
    with borrowed_logger() as logger, socket.create_server(("127.0.0.1", 0)) as taken:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        assert main([word.replace("TAKEN", str(taken.getsockname()[1])) for word in words]) == status
        capsys.readouterr()
        heard.clear()
        logger.info("Request %d", 1)
        assert heard == [("Request %d", (1,))]
        assert logger.handlers == [handler] and not capsys.readouterr().err
