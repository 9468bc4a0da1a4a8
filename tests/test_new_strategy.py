"""The cookbook's strategy, from its own file, reaches every feature with no further code."""

import contextlib
import json
import re

import pytest

from diffulex import Diffulex, SamplingParams
from diffulex.cli import main
from support import ROOT
from support.server import Server

FILE = ROOT / "examples" / "entropy_bounded.py"
NAME = f"{FILE}:EntropyBounded"
PROMPT = "Question: Eva owns 11 pens. She wins 4 and then drops 6. How many pens does Eva have?\nAnswer:"


def summaries(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.rglob("summary.json"))]


def test_the_page_shows_that_very_file():
    shown = re.search(r"```python\n(.*?)```", (ROOT / "docs/cookbook/new-strategy.md").read_text(), re.DOTALL)[1]
    assert shown == FILE.read_text() and len(shown.splitlines()) < 30


@pytest.mark.slow
def test_check(capsys):
    assert main(["check", NAME, "--entropy-bound", "0.5"]) == 0
    assert "holds every invariant" in capsys.readouterr().out


@pytest.mark.slow
def test_a_benchmark_and_a_sweep(tmp_path):
    words = [f"engine.decoding_strategy={NAME}", "eval.dataset_limit=4"]
    assert main(["bench", *words, "engine.entropy_bound=0", f"eval.output_dir={tmp_path / 'one'}"]) == 0
    assert main(["bench", "-m", *words, "engine.entropy_bound=0,99", f"eval.output_dir={tmp_path / 'sweep'}"]) == 0
    [single], [careful, bold] = summaries(tmp_path / "one"), summaries(tmp_path / "sweep")
    assert single["tpf"] == pytest.approx(careful["tpf"]) and bold["tpf"] > 2 * careful["tpf"]


@pytest.mark.slow
def test_the_server(tmp_path):
    def nfe_in_python(bound):
        llm = Diffulex("demo", decoding_strategy=NAME, entropy_bound=bound, device="cpu")
        return llm.generate([PROMPT], SamplingParams(0, 64))[0].nfe

    flags = ["--model", "demo", "--device", "cpu", "--decoding-strategy", NAME, "--entropy-bound", "99"]
    with contextlib.closing(Server(tmp_path / "log", flags)) as server:
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 64}
        by_flag = server.ready().http.post("/generate", json=body).json()["nfe"]
        by_request = server.http.post("/generate", json={**body, "decoding_options": {"entropy_bound": 0}}).json()[
            "nfe"
        ]
    assert by_flag == nfe_in_python(99) < by_request == nfe_in_python(0)
