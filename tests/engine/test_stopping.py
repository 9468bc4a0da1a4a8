"""Settled tokens become text that only grows, and that equals decoding them all at once."""

import functools
import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models

from diffulex import SamplingParams
from diffulex.contract.outputs import Output
from diffulex.text.stopping import Detokenizer, Stopper
from support import EOS, checkpoint

TOKENIZER = Tokenizer.from_file(checkpoint("sdar") + "/tokenizer.json")
DECODE = functools.partial(TOKENIZER.decode, skip_special_tokens=False)


def run(tokens, rng=None, watched=True, **settings):
    params, output = SamplingParams(**settings), Output(0, 0)
    seq = SimpleNamespace(stop_ids={EOS}, params=params, prompt_len=0, holes=[], limit=params.max_tokens)
    seq.model, seq.writable = SimpleNamespace(stop_texts=()), range
    stopper, reason, rest = Stopper(seq, output, DECODE, watched), None, list(tokens)
    while rest and reason is None:
        count, text, ids = rng.randint(1, 5) if rng else len(rest), output.text, list(output.token_ids)
        reason, rest = stopper.feed(rest[:count]), rest[count:]
        assert output.text.startswith(text) and output.token_ids[: len(ids)] == ids
    return stopper.close(reason or "max_nfe"), output.text, output.token_ids


@pytest.mark.parametrize("seed", range(40))
def test_any_grouping_of_any_bytes_gives_the_whole_decode(seed):
    rng = random.Random(seed)
    tokens = TOKENIZER.encode("naïve 你好 🙂 ab ab abc").ids + [rng.randrange(318) for _ in range(30)]
    whole = DECODE(tokens)
    assert run(tokens, rng) == run(tokens, rng, watched=False) == ("max_nfe", whole, tokens)
    stop = whole[rng.randrange(len(whole)) :][: rng.randint(1, 6)]
    reason, text, ids = run(tokens, rng, stop=[stop, "never"])
    assert (reason, text) == ("stop", whole.partition(stop)[0])
    assert (reason, text, ids) == run(tokens, stop=[stop, "never"])
    assert ids == tokens[: len(ids)] and DECODE(ids).startswith(text)


def test_a_stop_string_that_only_begins_is_given_back():
    tokens = TOKENIZER.encode("say: Quest").ids
    assert run([*tokens, EOS], stop="Question:") == ("eos", "say: Quest", tokens)


def test_a_special_token_can_be_a_stop_string():
    assert run([64, 317, 65], stop="<|bos|>") == ("stop", "a", [64])


def test_limits():
    assert run([1, 2, 2, 3, 3, 3, 3], max_repetition_run=3)[::2] == ("repetition", [1, 2, 2, 3, 3, 3])
    assert run([1, 2, EOS], max_tokens=2)[::2] == ("length", [1, 2])
    assert run([1, EOS, 2], max_tokens=2)[::2] == ("eos", [1])


def test_a_tokenizer_that_strips_the_leading_space_and_falls_back_to_bytes():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3, "▁": 4}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    detokenizer = Detokenizer(tokenizer.decode)
    assert [detokenizer.push([token]) for token in (0, 1, 2, 3, 2, 3, 4, 0)] == ["a", " b", "", "é", "", "é", " ", " a"]
