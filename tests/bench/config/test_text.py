"""Text stays text: in a config, a CSV and a terminal."""

import csv
import json
import random
import shlex
import subprocess
from pathlib import Path

import pytest

from diffulex import Diffulex
from diffulex.bench import store
from diffulex.bench.analysis import printing
from diffulex.bench.config import load_points
from diffulex.bench.config.interpolation import to_yaml
from diffulex.console.terminal import printable
from support.bench import samples, summary

TINY = ("eval.dataset_limit=1", "eval.max_tokens=2")
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\x7f\rover\u202e"
PIECES = ("${", "}", "eval.seed", "oc.env:HOME", "\\", "???", "$", " ", "'", "\n", "\x85", "\u2028", "\x1b", "é😀")


def is_harmless(text):
    return text.replace("\n", "").isprintable()


def test_any_text_passes_through_a_flag_and_a_stored_config(tmp_path):
    rng = random.Random(0)
    texts = ["???", "\\???", "\\\\???", "${eval.seed}", "\\${x}", "${...}", "${"]
    texts += ["".join(rng.choices(PIECES, k=rng.randint(1, 6))) for _ in range(300)]
    variables = {"list": texts, "nested": [{"${key}": text} for text in texts[:7]]}
    (flagged,) = load_points(None, flags={"eval.chat_template_kwargs": variables})
    assert flagged.eval.chat_template_kwargs == variables
    document = {"format": 1, "engine": {"model_path": "demo"}, "eval": {"chat_template_kwargs": variables}}
    (tmp_path / "config.yaml").write_text(to_yaml(document), encoding="utf-8")
    assert load_points(str(tmp_path))[0].eval.chat_template_kwargs == variables


@pytest.mark.parametrize(
    "written, read",
    [
        ("Seed ${eval.seed}, at ${price}", "Seed 5, at ${price}"),
        ("${oc.env:A_NAME} ${no:resolver} ${", "Ann ${no:resolver} ${"),
        (r"\${eval.seed}", "${eval.seed}"),
        ("${eval.metric}", "???"),
        ("???", "???"),
    ],
)
def test_an_override_refers_only_to_settings_and_resolvers(written, read, monkeypatch):
    monkeypatch.setenv("A_NAME", "Ann")
    (point,) = load_points(None, ["eval.seed=5", f"eval.system_instruction={written}"], flags={"eval.metric": "???"})
    assert point.eval.system_instruction == read


def test_a_config_may_have_such_text_in_its_folders_name_and_its_defaults(bench):
    bench.write("${x}/base.yaml", "# @package _global_\neval:\n  metric: \\???")
    path = bench.write("${x}/run.yaml", "format: 1\ndefaults: [demo, base]")
    assert load_points(str(path))[0].eval.metric == "???"


@pytest.mark.parametrize("text", ["???", "Pay \\${eval.seed} or ${oc.env:HOME}"])
def test_a_run_with_such_text_resumes_and_repeats(bench, text):
    variables = json.dumps({"names": [text]})
    flags = ("--system-instruction", text, "--chat-template-kwargs", variables, "--output-dir", "${eval.seed}")
    folder = bench(*flags, *TINY)
    first = summary(folder)["settings"]
    assert folder.parent.name == "${eval.seed}" and samples(folder)[0]["prompt"].startswith(text)
    assert (first["eval.system_instruction"], first["eval.chat_template_kwargs"]) == (text, {"names": [text]})
    (folder / "samples.jsonl").unlink()
    assert summary(bench(*shlex.split(printing.resume_command(folder))[2:]))["samples"] == 1
    assert summary(bench("--config", folder))["settings"] == first


def test_a_flag_for_a_mapping_takes_json(bench):
    message = bench.error("--chat-template-kwargs", "{a: 1")
    assert "chat_template_kwargs must be a mapping" in message and "takes JSON" in message


def test_no_cell_is_a_formula_and_numbers_stay_numbers(bench, monkeypatch):
    row = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", "a\r=1", "a-b", -1, -0.5, None]
    store.write_csv(path := bench.folder / "table.csv", [row])
    with path.open(newline="") as file:
        assert [*csv.reader(file)] == [["'=1+1", "'+1", "'-x", "'@SUM(A1)", "'\t=1", "a\r=1", "a-b", "-1", "-0.5", ""]]
    monkeypatch.setattr("diffulex.bench.analysis.plot.draw", lambda *_: None)
    root = bench("-m", "eval.system_instruction==A1,@b", *TINY)
    with (root / "sweep.csv").open(newline="") as file:
        assert [row["eval.system_instruction"] for row in csv.DictReader(file)] == ["'=A1", "'@b"]


@pytest.mark.slow
def test_no_command_prints_a_control_character(bench):
    bench("--system-instruction", ESCAPES, "--dry-run")
    assert is_harmless(bench.out) and r"\x1b]0;title\x07\x1b[2J\x9b31m\x7f\rover\u202e" in bench.out
    assert is_harmless(bench.error("--config", f"{ESCAPES}.yaml"))
    bench("--system-instruction", ESCAPES, "--output-dir", ESCAPES, *TINY)
    assert is_harmless(bench.out)
    (folder,) = (bench.folder / ESCAPES).iterdir()
    assert is_harmless(bench.command("compare", folder, bench(*TINY)))


def test_a_failures_cause_is_printed_harmlessly(bench, monkeypatch, caplog):
    def denoise(*_):
        raise ValueError(ESCAPES)

    monkeypatch.setattr("diffulex.strategies.block.BlockDiffusion.denoise", denoise)
    for words in (["bench", *TINY], ["check", "block"], ["generate", "hi"]):
        bench.command(*words, status=1)
        said = bench.err + "".join(caplog.messages[-1:])
        assert "title" in said and "\x1b" not in said and "\x9b" not in said


def test_generate_prints_the_models_text_harmlessly(bench, monkeypatch):
    def step(self, real=Diffulex.step):
        outputs, is_prefill = real(self)
        for output in outputs:
            output.text = ESCAPES
        return outputs, is_prefill

    monkeypatch.setattr(Diffulex, "step", step)
    assert bench.command("generate", "hi", "--max-tokens", "2") == printable(ESCAPES) + "\n" != ESCAPES + "\n"


@pytest.mark.parametrize("name", [ESCAPES + "é'\\", "'quoted", "~tilde", "null", "a b,${eval.seed}"])
def test_the_command_that_resumes_can_be_pasted(bench, name):
    bench.write(f"{name}/config.yaml", "format: 1\nengine: {model_path: demo}")
    command = printing.resume_command(Path(name))
    script = command.replace("diffulex bench", "printf %s", 1)
    word = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode()
    assert command.isprintable() and Path(load_points(None, [word])[0].eval.resume).samefile(name)
