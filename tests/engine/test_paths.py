"""The pass over a step's open positions, against enumeration."""

import itertools
import json
import math
import random
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from diffulex import Forward, SamplingParams, Sequence, UsageError
from diffulex.engine.run.bias import add_biases
from diffulex.engine.run.paths import constrain
from diffulex.engine.schedule.constraint import Constraint
from diffulex.engine.work import Bias, Biased
from diffulex.kernels.sampling import SETTINGS, Settings
from diffulex.kernels.torch.sampler import sample
from diffulex.text.automaton import Spellings
from diffulex.text.patterns import compile_pattern
from support.counting import Tally
from support.patterns import random_regex

TOKENS = [b"a", b"b", b"ab", b"\xc3", b"\xa9", None]
EOS, MASK = 5, 6


def matches(regex, length, least=0):
    """Every list of so many tokens that is a match, and then only end tokens."""
    for count in range(least, length + 1):
        for ids in itertools.product(range(EOS), repeat=count):
            text = b"".join(TOKENS[token] for token in ids).decode(errors="replace")
            if "\ufffd" not in text and re.fullmatch(regex, text):
                yield (*ids, *[EOS] * (length - count))


def chain_of(regex, length, written, predict, least=0):
    automaton = compile_pattern(json.dumps({"regex": regex}), Spellings(TOKENS, TOKENS), [], [], [EOS])
    model = SimpleNamespace(stop_ids=frozenset([EOS]), vocab_size=MASK + 1)
    seq = Sequence([], SamplingParams(min_tokens=least), model, length, MASK)
    seq.grow(length)
    for position, token in written.items():
        seq.write(position, token)
    return Constraint(automaton, seq, False).chains(seq, Forward(0, length, length, predict))[0]


def draw(chains, logits, temperature=0.0):
    """Each chain has the next so many rows, and its own seed. Gives the tokens and their confidences."""
    counts = [int((chain.steps[:, 0] >= 0).sum()) for chain in chains]
    firsts = np.cumsum([0, *counts])
    placed = [it._replace(steps=it.steps + (it.steps >= 0) * (at, 0)) for it, at in zip(chains, firsts, strict=False)]
    rows = [Settings(temperature, seed_low=seed, position=at) for seed, n in enumerate(counts) for at in range(n)]
    table, logits = np.array(rows, SETTINGS), logits.clone()
    odds = constrain(logits, 0, placed, table)
    results = sample(logits, MASK, torch.from_numpy(table.view(np.int32).reshape(len(table), -1)), 0)
    odds.weigh(results)
    return [tuple(part.long().tolist()) for part in results[:, 0].split(counts)], results[:, 1].split(counts)


def test_greedy_candidates_are_the_best_valid_path_for_each_of_a_mixed_batch():
    rng, cases = random.Random(0), []
    torch.manual_seed(0)
    while len(cases) < 60:
        regex, length, least = random_regex(rng, 3, ["a", "b", "é", "."]), rng.randint(2, 4), rng.randint(0, 2)
        if not (valid := [*matches(regex, length, least)]):
            with pytest.raises(UsageError, match="No answer of"):
                chain_of(regex, length, {}, [0], least)
            continue
        some, order = rng.choice(valid), rng.sample(range(length), length)
        count = rng.randint(1, length)
        predict, written = order[:count], {at: some[at] for at in order[count:] if rng.random() < 0.6}
        logits = 3 * torch.randn(count, MASK + 1)
        fitting = {tuple(ids[at] for at in predict) for ids in valid if all(ids[at] == written[at] for at in written)}
        best = max(fitting, key=lambda ids, logits=logits: logits[range(len(ids)), ids].sum())
        cases.append((chain_of(regex, length, written, predict, least), logits, best))
    chains, logits, expected = zip(*cases, strict=True)
    assert draw(chains, torch.cat(logits))[0] == list(expected)


@pytest.mark.parametrize(("regex", "written"), [("(ab|é)+a?", {}), ("a*b.?", {1: 1})])
def test_samples_follow_the_distribution_over_valid_paths(regex, written):
    torch.manual_seed(1)
    predict, count = [at for at in range(4) if at not in written], 6000
    logits = torch.randn(len(predict), MASK + 1)
    valid = [ids for ids in matches(regex, 4) if all(ids[at] == written[at] for at in written)]
    valid = [tuple(ids[at] for at in predict) for ids in valid]
    odds = torch.stack([logits[range(len(ids)), ids].sum() / 0.8 for ids in valid]).softmax(0).tolist()
    drawn = Counter(draw([chain_of(regex, 4, written, predict)] * count, logits.repeat(count, 1), 0.8)[0])
    assert drawn.keys() <= {*valid}
    for ids, share in zip(valid, odds, strict=True):
        assert abs(drawn[ids] - count * share) < 4 * math.sqrt(count * share) + 1


def test_confidence_is_the_probability_among_valid_paths_of_the_token_at_its_place_in_the_pattern():
    torch.manual_seed(2)
    regex, logits = "a*b.?", torch.randn(4, MASK + 1)
    chain, valid = chain_of(regex, 4, {}, range(4)), [*matches(regex, 4)]
    odds = torch.stack([logits[range(4), ids].sum() for ids in valid]).softmax(0).tolist()
    [best], [confidence] = draw([chain], logits)

    def steps(ids):
        moves, classes = chain.automaton.moves, chain.automaton.classes
        states = itertools.accumulate(ids, lambda state, token: moves[classes[token], state], initial=chain.state)
        return [*zip(states, ids, strict=False)]

    expected = [
        sum(p for ids, p in zip(valid, odds, strict=True) if steps(ids)[at] == steps(best)[at]) for at in range(4)
    ]
    assert confidence.tolist() == pytest.approx(expected, rel=1e-4)


def test_any_subset_of_edits_keeps_the_match():
    torch.manual_seed(3)
    valid, old = {*matches("a.b|b.a", 4)}, (0, 0, 1, EOS)
    chain = chain_of("a.b|b.a", 4, dict(enumerate(old)), range(4))
    drawn = {*draw([chain] * 50, torch.randn(200, MASK + 1), 1.0)[0]}
    assert len(drawn) > 1
    assert all(mix in valid for new in drawn for mix in itertools.product(*zip(old, new, strict=True)))


@pytest.mark.parametrize("temperature", [0, 1e-30, 1])
def test_a_path_is_found_however_unlikely_and_a_nan_stays_with_its_request(temperature):
    logits = torch.zeros(4, MASK + 1)
    logits[0, 0], logits[1, 1], logits[3] = -torch.inf, -900, torch.nan
    tokens, confidence = draw([chain_of("ab", 2, {}, range(2), least=2)] * 2, logits, temperature)
    assert tokens[0] == (0, 1) and confidence[0].tolist() == [1, 1] and confidence[1].isnan().any()


def test_the_launches_do_not_grow_with_the_requests_and_none_waits():
    def tally(count):
        kinds = [chain_of(regex, 4, {}, range(4)) for regex in ("a*b.?", "(ab|é)+")]
        chains = [kinds[at % 2]._replace(steps=kinds[0].steps + np.array([4 * at, 0])) for at in range(count)]
        biased = [Biased(Bias(np.array([1]), np.ones(1, np.float32), 0), chain.steps[:, 0]) for chain in chains]
        logits = torch.empty(4 * count, MASK + 1, device="meta")
        with Tally() as counted:
            add_biases(logits, 0, biased)
            constrain(logits, 0, chains, np.array([Settings(1.0)] * len(logits), SETTINGS))
        return counted.counts["launches"], counted.counts["syncs"]

    tally(2)  # sends the automata, which then stay
    assert tally(2) == tally(16) and tally(2)[0] > 0 == tally(2)[1]
