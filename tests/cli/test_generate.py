import io
import os
import pty
import re
import subprocess
import sys

import pytest

from diffulex import SamplingParams
from diffulex.cli import main
from diffulex.cli.live import View
from diffulex.console.terminal import INERT, printable
from diffulex.contract.outputs import Output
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


INFILL = ["generate", "--model", checkpoint("llada"), "--device", "cpu", "--decoding-strategy", "semi_ar"]


def test_gaps_are_filled_only_when_asked_for(capsys):
    llm, text = load("llada", decoding_strategy="semi_ar"), "Tom<gap:3> has<gap> hats <gaps>"
    ids = llm.generate([["Tom", None, None, None, " has", None, " hats <gaps>"]], SamplingParams(0))[0].token_ids
    assert main([*INFILL, text, "--gaps"]) == 0
    first, second = llm.tokenizer.decode(ids[:3]), llm.tokenizer.decode(ids[3:])
    assert capsys.readouterr().out == printable(f"Tom{first} has{second} hats <gaps>\n", INERT)
    assert main([*INFILL, text, "--raw", "--max-tokens", "4"]) == 0
    out, err = capsys.readouterr()
    assert out == printable(llm.generate([text], SamplingParams(0, 4))[0].text + "\n", INERT)
    assert "pass --gaps" in err


def test_a_space_before_a_gap_gets_a_warning(capsys):
    assert main([*INFILL, "Tom has <gap> hats", "--gaps"]) == 0
    assert "holds the space before it" in capsys.readouterr().err


def test_a_suffix_leaves_a_short_gap_in_plain_text(capsys):
    [expected] = load("llada", decoding_strategy="semi_ar").generate(["Tom"], SamplingParams(0, 32, suffix=" hats"))
    assert main([*INFILL, "Tom", "--suffix", " hats"]) == 0
    assert capsys.readouterr().out == printable(expected.text + "\n", INERT)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["Tom"], "The prompt has no gap."),
        (["Tom <gap:0>"], "<gap:0> must give a number"),
        (["Tom <gap:some>"], "<gap:some> must give a number"),
        (["Tom <gap:999999999>"], "over max_model_len"),
        (["Tom <gap>", "--max-tokens", "3"], "leave out --max-tokens"),
    ],
)
def test_mistakes_with_gaps(capsys, words, message):
    assert main([*INFILL, "--gaps", *words]) == 2
    assert message in capsys.readouterr().err


def test_speculation_shows_its_steps_beside_its_forwards(capsys):
    words = ["generate", "hi", *FLAGS, "--accept-threshold", "1", "--ignore-eos"]
    assert main(words) == 0
    plain = capsys.readouterr()
    assert main([*words, "--speculative-steps", "3"]) == 0
    guessed = capsys.readouterr()
    steps, forwards = re.search(r"in (\d+) steps and (\d+) forwards", guessed.err).groups()
    assert guessed.out == plain.out and f"in {steps} forwards" in plain.err and int(forwards) < int(steps)


def test_the_live_view_strikes_out_erased_tokens_between_the_given_text():
    view, gapped = View(lambda ids: "".join(map(chr, ids))), [65, None, None, 66, None, 67]
    assert view.render(Output(0, 3, draft_ids=[None, 120, None], gapped_prompt=gapped)).plain.startswith("A░xB░C\n")
    text = view.render(Output(0, 3, token_ids=[119], draft_ids=[None, 121], nfe=2, steps=3, gapped_prompt=gapped))
    assert text.plain == "AwxByC\nstep 3, forward 2"
    assert [text.plain[span.start : span.end] for span in text.spans if "strike" in span.style] == ["x"]
