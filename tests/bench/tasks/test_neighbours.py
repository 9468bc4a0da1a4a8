import json
import sys

import lm_eval.tasks
import pytest

from diffulex.bench.config.settings import EvalOptions
from diffulex.bench.runs.scorers import scorers_of
from diffulex.bench.tasks import load_documents

TASK = "task: forked\ntest_split: test\ndoc_to_text: !function utils.ask\ndoc_to_target: answer\n"


@pytest.mark.parametrize(
    ("place", "source"),
    [
        ("lm_eval/tasks/humaneval", "from lm_eval.tasks.humaneval.wording import WORD\ndef ask(doc): return WORD"),
        ("lm_eval/tasks/humaneval", "from .wording import WORD\ndef ask(doc): return WORD"),
        ("lm_eval/tasks/new/deep", "from lm_eval.tasks.new.deep import wording\ndef ask(doc): return wording.WORD"),
        ("copied/mbpp", "def ask(doc):\n    from lm_eval.tasks.mbpp.wording import WORD\n    return WORD"),
        ("mine", "import wording\ndef ask(doc): return wording.WORD"),
    ],
)
def test_each_fork_gets_the_files_beside_its_task(tmp_path, monkeypatch, place, source):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(lm_eval.tasks, "__path__", list(lm_eval.tasks.__path__))
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"answer": "7"}))
    scorers = []
    for fork in ("first", "second"):
        (folder := tmp_path / fork / place).mkdir(parents=True)
        for name, text in {"forked.yaml": TASK, "utils.py": source, "wording.py": f"WORD = {fork!r}"}.items():
            (folder / name).write_text(text)
        options = EvalOptions(dataset_name="forked", include_path=str(folder), dataset_data_files=str(data))
        (document,) = load_documents(options, str)
        assert document.instances[0].args[0] == fork
        scorers.append(scorers_of([document]))
    assert scorers[0] != scorers[1]
