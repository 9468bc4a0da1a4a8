import logging
import os
import shutil

import pytest
import torch

from diffulex.console.logs import borrowed_logger

# The models are tiny, and the suite runs in several processes.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

# Triton reads this when a kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("No CUDA device.")


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("There is no chromium on the PATH.")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    from support.bench import Bench

    monkeypatch.chdir(tmp_path)
    return Bench(tmp_path, capsys)


@pytest.fixture(autouse=True)
def no_handler_outlives_its_stream():
    """Some libraries give a logger a handler, which would go on writing to one test's closed stderr."""
    before = list(logging.root.handlers)
    with borrowed_logger("lm_eval"):
        yield
    for handler in set(logging.root.handlers) - set(before):
        if type(handler) is logging.StreamHandler:
            logging.root.removeHandler(handler)


@pytest.fixture(autouse=True)
def the_loggers_are_left_as_found():
    """Else a later test would fail, and only when it happens to run in the same process."""

    def settings():
        return [
            (each.level, each.propagate, each.filters[:], each.handlers[:])
            for each in map(logging.getLogger, ("diffulex", "uvicorn"))
        ]

    before = settings()
    yield
    assert settings() == before
