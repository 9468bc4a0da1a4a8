"""Checks of adapters and updates against engines of their own, for any way of running the golden "dream"."""

import functools
import itertools

import pytest
import torch
from safetensors.torch import load_file

from diffulex import Diffulex, SamplingParams, UsageError
from support import adapter, load
from support.models import CHECKPOINTS, copy_of, edit_tensors

PROMPT = list(range(20, 40))
OPTIONS = {"decoding_strategy": "block", "block_size": 4, "page_size": 4}
"""Under these the prompt's pages are shared."""
NAMES = (None, "dream-qv", "dream-patterns", "dream-d2f")


def answers(llm, names=(None,)):
    """From one batch: the tokens, and their log-probabilities, which show far smaller changes."""
    params = [SamplingParams(0, 6, logprobs=0, adapter=name) for name in names]
    return [[*output.completion_ids, *output.logprobs] for output in llm.generate([PROMPT] * len(names), params)]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one == pytest.approx(other, abs=2e-3)


@functools.cache
def own_answer(name, **options):
    return answers(load("dream", lora_path=name and adapter(name), **OPTIONS, **options))[0]


def fresh(folder, **options):
    return Diffulex(folder, **{"device": "cpu", "num_pages": 64} | OPTIONS | options)


def trained(name, tmp_path):
    """A golden checkpoint with every tensor changed: its folder, and the tensors."""
    folder, generator = copy_of(CHECKPOINTS / name, tmp_path), torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    tensors = {n: t * (1 + 0.2 * torch.randn(t.shape, generator=generator)) for n, t in tensors.items()}
    edit_tensors(folder / "model.safetensors", tensors)
    return folder, tensors


def check_adapters(llm, **options):
    expected = [own_answer(name, **options) for name in NAMES]
    assert all(one != pytest.approx(other, abs=2e-2) for one, other in itertools.combinations(expected, 2))
    for name in NAMES[1:]:
        llm.load_adapter(name, adapter(name))
    assert_same(answers(llm, NAMES), expected)
    assert_same(answers(llm, NAMES[::-1] * 2), expected[::-1] * 2)
    assert llm.stats().cached_tokens
    llm.unload_adapter("dream-qv")
    llm.load_adapter("new", adapter("dream-rslora"))  # It takes the slot, whose pages were cached.
    assert_same(answers(llm, ["new", *NAMES[2:]]), [own_answer("dream-rslora", **options), *expected[2:]])


def check_updates(llm, tmp_path, **options):
    """It leaves the weights as they were."""
    (folder, tensors), names = trained("dream", tmp_path), [None] * 4
    before, after = answers(llm, names), answers(fresh(folder, **options)) * 4
    assert before[0] != pytest.approx(after[0], abs=2e-2)
    with pytest.raises(UsageError, match=r"shape \[3\] for model.norm.weight"):
        llm.update_weights(tensors | {"model.norm.weight": torch.ones(3)})
    assert_same(answers(llm, names), before)
    llm.sleep()
    llm.update_weights(tensors.items())
    llm.wake_up()
    assert_same(answers(llm, names), after)
    llm.update_weights(CHECKPOINTS / "dream")
    assert_same(answers(llm, names), before)
