import contextlib

import openai
import pytest

from support import load
from support.server import PATIENCE, SDAR, RiggedServer


@pytest.fixture(scope="session")
def llm():
    """The library, whose answers the server must give."""
    with load("sdar") as engine:
        yield engine


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flags = [*SDAR, "--num-pages", 512, "--served-model-name", "tiny", "--torch-profiler-dir", folder / "traces"]
    with contextlib.closing(RiggedServer(folder / "log", flags, key="sesame")) as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    """Whatever a test does to it, it must stay healthy, log no traceback and get all its pages back."""
    start = len(shared_server.log())
    yield shared_server
    shared_server.release()
    shared_server.until_idle()
    assert shared_server.health()["status"] == "ready"
    assert "Traceback" not in shared_server.log()[start:]


@pytest.fixture
def client(server):
    http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)
    settings = {"api_key": server.key, "max_retries": 0, "timeout": PATIENCE, "http_client": http_client}
    with openai.OpenAI(base_url=f"{server.url}/v1", **settings) as official:
        yield official


@pytest.fixture
def start(tmp_path):
    """Starts servers of a test's own."""
    with contextlib.ExitStack() as stack:
        servers = []

        def start_one(*flags, kind=RiggedServer, **named):
            servers.append(kind(tmp_path / f"server{len(servers)}.log", flags, **named))
            return stack.enter_context(contextlib.closing(servers[-1]))

        yield start_one
