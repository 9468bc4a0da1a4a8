import io
import os
import pty
import subprocess
import sys

import pytest

from diffulex import SamplingParams
from diffulex.cli import main
from support import GOLDEN, checkpoint, load
from support.models import copy_of, edit_json

FLAGS = ["--model", checkpoint("sdar"), "--device", "cpu", "--max-tokens", "24", "--block-size", "8"]


def test_it_prints_the_librarys_answer(capsys, monkeypatch):
    llm, greedy = load("sdar", block_size=8), SamplingParams(0, 24)
    assert main(["generate", "hi", *FLAGS]) == 0
    printed = capsys.readouterr()
    assert printed.out == llm.chat([{"role": "user", "content": "hi"}], greedy)[0].text + "\n"
    assert "forwards" in printed.err
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffhi\r\n"))
    assert main(["generate", "--raw", *FLAGS]) == 0
    assert capsys.readouterr().out == llm.generate(["hi"], greedy)[0].text + "\n"


def test_a_recipe_gives_its_template_variables_and_its_bos(tmp_path, capsys):
    folder = copy_of(GOLDEN / "checkpoints" / "sdar", tmp_path)
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}{{ suffix }}")
    recipe = tmp_path / "recipe.yaml"
    evaluation = "{add_bos_token: true, chat_template_kwargs: {suffix: '!'}}"
    recipe.write_text(f"format: 1\nengine: {{model_path: {folder}}}\neval: {evaluation}")
    assert main(["generate", "hi", "--config", str(recipe), "--max-tokens", "24"]) == 0
    assert capsys.readouterr().out == load("sdar").generate(["<|bos|>hi!"], SamplingParams(0, 24))[0].text + "\n"


@pytest.mark.slow
def test_a_terminal_sees_the_masks():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "diffulex", "generate", "hi", *FLAGS]
    env = {**os.environ, "TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(screen, 4096):
                shown += chunk
        except OSError:  # how Linux says that the other end has closed
            pass
    os.close(screen)
    assert process.returncode == 0 and "░".encode() in shown


def test_a_flag_wins_over_the_recipe_and_a_new_strategy_drops_the_old_ones_options(capsys):
    assert main(["generate", "hi", "--config", "demo", "--decoding-strategy", "timestep", "--max-tokens", "3"]) == 0
    assert "warning: demo was not trained for the strategy timestep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([""], "The prompt is empty."),
        (["hi", "--temprature", "1"], "Did you mean '--temperature'?"),
        (["hi", "--temperature", "hot"], "temperature must be a number"),
        (["hi", "--buffer-size", "2"], "does not apply to the strategy block"),
        (["hi", "--mask-token-id", "999"], "999"),
        (["hi", "--trace", "no/such/folder/trace.html"], "there is no folder"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, words, message):
    assert main(["generate", *FLAGS, *words]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
