import json
import re
from fractions import Fraction
from importlib.resources import files
from itertools import islice

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from diffulex.bench.demo.batches import generate_batches
from diffulex.bench.demo.problems import DATA_DIR, generate_problems, write_data
from diffulex.bench.demo.tokenizer import MASK_ID, PAD_ID, train_tokenizer
from diffulex.bench.demo.train import train

CHECKPOINT = files("diffulex") / "demo"


def take(split, count, seed=0):
    return list(islice(generate_problems(split, seed), count))


def solve(question):
    """Return every running total, worked out from the words alone."""
    opening, events, _ = question.split(". ")
    totals = [Fraction(re.search(r"\d+", opening)[0])]
    for event in re.split(", | and then ", events):
        words = event.removeprefix("She ").removeprefix("He ").split()
        if words[-1] == "half":
            totals.append(totals[-1] / 2)
        elif words[0] in ("doubles", "triples"):
            totals.append(totals[-1] * {"doubles": 2, "triples": 3}[words[0]])
        else:
            sign = {"buys": 1, "finds": 1, "gets": 1, "wins": 1, "loses": -1, "sells": -1, "gives": -1, "drops": -1}
            totals.append(totals[-1] + sign[words[0]] * int(re.search(r"\d+", event)[0]))
    return tuple(totals)


def calculation(answer):
    return answer.split(". ")[0]


@pytest.fixture(scope="module")
def tokenizer():
    return PreTrainedTokenizerFast.from_pretrained(CHECKPOINT)


def test_the_seed_decides_the_problems():
    assert take("train", 50, seed=1) == take("train", 50, seed=1)
    assert take("train", 50, seed=1) != take("train", 50, seed=2)


def test_an_unknown_split_is_refused():
    with pytest.raises(ValueError, match="'validation'"):
        take("validation", 1)


@pytest.mark.parametrize("split", ["train", "test"])
def test_answers_follow_from_the_questions(split):
    for problem in take(split, 500):
        totals = solve(problem.question)
        steps = re.findall(r"(\d+) (\S) (\d+) = (\d+)", problem.answer)
        assert [int(step[0]) for step in steps] == list(totals[:-1])
        assert [int(step[3]) for step in steps] == list(totals[1:])
        for left, symbol, right, result in steps:
            a, b = int(left), int(right)
            assert {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[symbol] == int(result)
        assert problem.answer.endswith(f"\n#### {totals[-1]}")


def test_committed_data_is_what_the_generator_writes(tmp_path):
    write_data(tmp_path)
    for name in ("train.jsonl", "test.jsonl"):
        assert (DATA_DIR / name).read_text() == (tmp_path / name).read_text()


@pytest.mark.slow
def test_no_seed_or_wording_brings_a_test_calculation_into_training():
    held_out = {calculation(json.loads(line)["answer"]) for line in (DATA_DIR / "test.jsonl").read_text().splitlines()}
    assert len(held_out) > 150
    for seed in range(3):
        assert held_out.isdisjoint(calculation(problem.answer) for problem in take("train", 3000, seed))


def test_the_bundled_tokenizer_takes_any_text(tokenizer):
    text = "  naïve 数学 🙂\t1,234.5\r\n\x00 "
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert [tokenizer.decode([token]) for token in tokenizer.encode("is 2048")][-4:] == [" 2", "0", "4", "8"]


def test_the_chat_template_renders_the_gsm8k_prompt(tokenizer):
    messages = [{"role": "user", "content": "How many?"}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert prompt == "Question: How many?\nAnswer:"


def test_no_mask_can_see_its_own_answer():
    batches = generate_batches(generate_problems("train"), train_tokenizer(take("train", 200)), size=8, seed=0)
    for batch in islice(batches, 8):
        # Information travels through other tokens too, one hop for each layer.
        reach = torch.linalg.matrix_power(batch.visible[:, 0].float(), 4) > 0
        same_position = batch.positions[:, :, None] == batch.positions[:, None, :]
        masked = batch.input_ids == MASK_ID
        assert (reach & same_position).sum(-1)[masked].eq(1).all()
        assert not (reach & (batch.input_ids == PAD_ID)[:, None, :])[masked].any()


@pytest.mark.slow
def test_the_training_script_writes_the_bundled_layout(tmp_path):
    train(tmp_path, steps=1, seed=0)
    for name in ("config.json", "tokenizer_config.json"):
        assert json.loads((tmp_path / name).read_text()) == json.loads((CHECKPOINT / name).read_text())
    trained, bundled = (json.loads((folder / "tokenizer.json").read_text()) for folder in (tmp_path, CHECKPOINT))
    assert trained["model"]["vocab"] == bundled["model"]["vocab"]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 4_000_000
