"""The cookbook's strategy, from its own file, reaches every feature with no further code."""

import contextlib
import json
import re

import pytest

from diffulex import Diffulex, SamplingParams, Sequence
from diffulex.cli import main
from support import ROOT, load, preempt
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


IDS = [17, 250, 3, 99, 141, 58]
SHORT = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "trace": True}


@pytest.fixture(scope="module")
def example():
    """Runs a class of the tour, and requires the same writes when it is preempted and speculating."""
    file, llm = ROOT / "examples" / "tour.py", load("llada", page_size=4)

    def run(name, prompt=IDS, **options):
        chosen = {"decoding_strategy": f"{file}:{name}", "decoding_options": options, **SHORT}
        [output] = llm.generate([prompt], SamplingParams(**chosen))
        req_id = llm.add_request(prompt, SamplingParams(speculative_steps=2, **chosen))
        while not (disturbed := llm.step()[0][0]).is_finished:
            if disturbed.steps > 2 * disturbed.preemptions:
                preempt(llm, req_id)
        assert output.error is None and [write[:4] for write in disturbed.trace] == [
            write[:4] for write in output.trace
        ]
        return output

    return run


def test_the_guides_branches(example, monkeypatch):
    kept, keep = [], Sequence.keep
    monkeypatch.setattr(Sequence, "keep", lambda seq, branch: kept.append(branch) or keep(seq, branch))
    assert example("Lookahead").nfe == 9 and kept


def test_the_guides_scattered_rows(example):
    assert example("MasksOnly").positions_computed == 14 + 7 + 6 + 5 + 14 + 3 + 2 + 1


def test_the_guides_position_ids_and_hidden_key(example):
    plain = example("OneByOne").trace
    assert example("Distant", distance=0).trace == plain != example("Distant").trace
    assert example("NoSink").trace != plain


def test_the_guides_hook(example):
    usual = example("OneByOne").token_ids
    assert set(usual).isdisjoint(example("Banning", banned=usual).token_ids)


def test_the_guides_erasing(example):
    first, *_, erased, again = example("SecondThoughts").trace
    assert (erased.how, erased.token, erased.offset, again.offset) == (
        "erased",
        first.token,
        first.offset,
        first.offset,
    )


def test_the_guides_holes(example):
    order = [write.offset for write in example("FromTheEdges", [17, None, None, None, 99]).trace]
    assert sorted(order) == [0, 1, 2] and order[0] != 1
