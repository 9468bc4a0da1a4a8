"""Running `diffulex bench` in this process, and small tasks and strategies for it."""

import json
import re
import textwrap
from pathlib import Path

import yaml

from diffulex.cli import main
from support import ROOT

DEMO_DATA = ROOT / "bench" / "demo" / "data"
TIMED = ("elapsed", "seconds")


class Bench:
    """Each call is one command. It gives the folder of the results, and keeps what was printed."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def command(self, *words, status=0):
        self._capsys.readouterr()
        found = main(list(map(str, words)))
        self.out, self.err = self._capsys.readouterr()
        assert found == status, self.err
        return self.out

    def __call__(self, *words, status=0):
        found = re.search(r"^Results: (.*)$", self.command("bench", *words, status=status), re.MULTILINE)
        return found and Path(found[1]).absolute()

    def error(self, *words):
        self(*words, status=2)
        return self.err

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def data(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def task(self, name, rows, **definition):
        """The words that run a new lm-eval task on these documents."""
        self.write(f"tasks/{name}.yaml", yaml.safe_dump({"task": name, "test_split": "test", **definition}))
        data = self.data(f"{name}.jsonl", rows)
        return (
            f"eval.include_path={self.folder / 'tasks'}",
            f"eval.dataset_name={name}",
            f"eval.dataset_data_files={data}",
        )

    def scripted(self, replies):
        """The words that make the demo model give a reply to each prompt that holds its key."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(ROOT / "diffulex" / "demo" / "tokenizer.json"))
        ids = {key: [*tokenizer.encode(reply).ids, 1] for key, reply in replies.items()}
        path = self.write("scripted.py", SCRIPTED.format(tokenizer=str(ROOT / "diffulex/demo/tokenizer.json"), ids=ids))
        return f"engine.decoding_strategy={path}:Scripted"


SCRIPTED = """
from dataclasses import dataclass
from tokenizers import Tokenizer
from diffulex.strategies.templates import MultiBlock

TOKENIZER, REPLIES = Tokenizer.from_file({tokenizer!r}), {ids!r}

@dataclass(frozen=True, kw_only=True)
class Scripted(MultiBlock):
    per_step: int = 1024

    def denoise(self, seq, block, prediction):
        prompt = TOKENIZER.decode(seq.tokens[: seq.prompt_len])
        (reply,) = (ids for key, ids in REPLIES.items() if key in prompt)
        for position in seq.masked(block.start, block.end)[: self.per_step]:
            seq.write(position, reply[min(position - seq.prompt_len, len(reply) - 1)])
"""

CHOICE_TASK = {
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def samples(folder):
    return lines(folder / "samples.jsonl")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def untimed(value):
    if isinstance(value, dict):
        return {key: untimed(inner) for key, inner in value.items() if key not in TIMED}
    return list(map(untimed, value)) if isinstance(value, list) else value
