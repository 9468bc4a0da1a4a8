"""Running generated code, and the scorers of code tasks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import psutil
import pytest

from diffulex import DiffulexWarning, UsageError
from diffulex.bench.config.settings import EvalOptions
from diffulex.bench.tasks import execution, load_documents
from diffulex.bench.tasks.catalog import BUILT_IN
from diffulex.bench.tasks.execution import CodeEval, outcome
from diffulex.bench.tasks.private import filters_of
from support.bench import samples, summary

CODE = "def triple(n):\n    return 3 * n\n"
MBPP = {"text": "Triple it.", "code": CODE, "test_list": [f"assert triple({n}) == {3 * n}" for n in range(3)]}
HUMANEVAL = {
    "prompt": 'def triple(n):\n    """Three times n."""\n',
    "canonical_solution": "    return 3 * n\n",
    "test": "def check(f):\n    assert f(2) == 6\n",
    "entry_point": "triple",
}
CRUX = {"code": "def f(s):\n    return s + '#=='", "input": "'a'", "output": "'a#=='"}


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("import os\nassert 'HF_TOKEN' not in os.environ\nprint('time')\nif __name__ == '__main__': input()", "passed"),
        ("def f(:", "syntax"),
        ("assert 1 == 2", "assertion"),
        *((program, "exception") for program in ("raise SystemExit(0)", "import os; os._exit(0)", "input()")),
        ("eval('(')", "exception"),
    ],
)
def test_a_program_passes_only_by_running_to_its_end(monkeypatch, program, expected):
    monkeypatch.setitem(os.environ, "HF_TOKEN", "made-up")
    assert outcome(program) == expected


def test_pass_at_k_counts_each_candidate():
    found, _ = CodeEval().compute(["assert x"], [["x = 1", "x = 0", "x = 0"]], k=[1, 2, 5])
    assert found == pytest.approx({"pass@1": 1 / 3, "pass@2": 2 / 3})


def family(notes):
    """A program with a child and a daemon, which all ignore SIGTERM. Each notes its id and its folder."""
    return f"""
import os, pathlib, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork() and not os.fork():
    os.setsid()
pathlib.Path({str(notes)!r}, str(os.getpid())).symlink_to(os.getcwd())
time.sleep(60)
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_gone(notes):
    return not any(psutil.pid_exists(int(note.name)) or note.exists() for note in notes.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands over a daemon")
@pytest.mark.slow
def test_the_time_limit_ends_all_that_a_program_started(tmp_path):
    assert outcome(family(tmp_path), timeout=1) == "time"
    assert len(list(tmp_path.iterdir())) == 3 and all_gone(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands over a daemon")
@pytest.mark.parametrize(("kill", "whole_job"), [(signal.SIGKILL, False), (signal.SIGTERM, True)])
def test_nothing_outlives_a_benchmark_that_is_killed(tmp_path, kill, whole_job):
    # The module alone, since its package takes seconds to import.
    source = Path(execution.__file__).read_text().replace("\nfrom .", "\n# from .")
    script = f"__file__ = {execution.__file__!r}\n{source}\noutcome({family(tmp_path)!r}, 60)"
    with subprocess.Popen([sys.executable, "-c", script]) as benchmark:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3)
        for process in [benchmark, *psutil.Process(benchmark.pid).children(recursive=True) * whole_job]:
            process.send_signal(kill)
    wait_until(lambda: all_gone(tmp_path))


def load(folder, name, rows, **options):
    (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options |= {"dataset_data_files": str(data), "confirm_run_unsafe_code": True, "num_fewshot": 0}
    return load_documents(EvalOptions(dataset_name=name, **options), str)


def score(document, reply):
    (instance,), (ensemble,) = document.instances, filters_of(document.task)
    instance.resps = [reply]
    ensemble.apply([instance])
    return next(iter(document.task.process_results(instance.doc, [instance.filtered_resps[ensemble.name]]).values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mbpp_instruct", "mbpp_plus_instruct"])
def test_a_reply_goes_on_in_the_fence_that_the_prompt_opened(tmp_path, name):
    (document,) = load(tmp_path, name, [MBPP])
    right = [f"{CODE}```\nUse:\n```\ntriple(\n```", f"import re\n{CODE}```", f"\n{CODE}", f"```python\n{CODE}```"]
    assert [score(document, reply) for reply in right] == [1] * 4
    assert [score(document, reply) for reply in ("", "def triple(n): return 1\n```")] == [0, 0]


@pytest.mark.slow
def test_a_predicted_output_may_be_a_string(tmp_path):
    (document,) = load(tmp_path, "cruxeval_output", [CRUX])
    replies = ["\n[ANSWER]\nassert f('a') == 'a#=='\n", "'a#=='  # joined", "assert f('a') == 'a'", ""]
    assert [score(document, reply) for reply in replies] == [1, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "row"),
    [
        *((name, HUMANEVAL) for name in ("humaneval", "humaneval_instruct", "humaneval_64", "humaneval_chat")),
        (
            "humaneval_single_line_infilling",
            HUMANEVAL | {"canonical_solution": "    n *= 3\n", "suffix": "    return n"},
        ),
        *((name, MBPP) for name in ("mbpp", "mbpp_chat")),
        ("cruxeval_input_cot", CRUX | {"input": "''", "output": "'#=='"}),
    ],
)
def test_the_scorers_accept_reference_solutions(tmp_path, name, row):
    with warnings.catch_warnings(action="error", category=DiffulexWarning):
        assert len(load(tmp_path, name, [row])) == 1


@pytest.mark.slow
def test_a_broken_scorer_is_refused_and_a_faulty_solution_is_named(tmp_path):
    with pytest.warns(DiffulexWarning, match="1 of the first 2 reference solutions fail .* document 1"):
        load(tmp_path, "mbpp_instruct", [MBPP, MBPP | {"code": "def triple(n): return n"}])
    unmended = {"include_path": str(shutil.copytree(BUILT_IN / "mbpp", tmp_path / "copy"))}
    with pytest.raises(UsageError, match="rejects 1 of the first 1 reference solutions, although they pass"):
        load(tmp_path, "mbpp_instruct", [MBPP], **unmended)
    with pytest.warns(DiffulexWarning, match="rejects 1 of"):
        load(tmp_path, "mbpp_instruct", [MBPP], **unmended, allow_faulty_data=True)


@pytest.mark.slow
def test_a_run_names_the_cause_of_each_failure(bench):
    bodies = ["return 3 * n", "return (", "return n", "return n / 0"]
    rows = [HUMANEVAL | {"prompt": f"# <{index}>\n" + HUMANEVAL["prompt"]} for index in range(4)]
    replies = {f"<{i}>": f"Sure:\n```python\ndef triple(n):\n    {body}\n```" for i, body in enumerate(bodies)}
    words = ["task=humaneval_chat", "eval.confirm_run_unsafe_code=true", "eval.max_tokens=96", bench.scripted(replies)]
    folder = bench(*words, f"eval.dataset_data_files={bench.data('rows.jsonl', rows)}")
    expected = ["passed", "syntax", "assertion", "exception"]
    assert [sample["outcomes"] for sample in samples(folder)] == [{each: 1} for each in expected]
    assert summary(folder)["tasks"]["humaneval_chat"]["outcomes"] == dict.fromkeys(expected, 1)
    assert summary(folder)["accuracy"] == 0.25 and "syntax 1" in bench.out
