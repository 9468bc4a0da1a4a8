"""Which matrices round their activations to 8 bits."""

import json

import pytest
import torch
from safetensors.torch import load_file

from diffulex import Diffulex, SamplingParams, UsageError
from diffulex.kernels.linear import multiplied
from diffulex.loading.schemes import read_scheme
from support import load
from support.compressed import compress
from support.models import CHECKPOINTS


def quantized(folder, preset, **weights):
    source = CHECKPOINTS / "sdar"
    config = json.loads((source / "config.json").read_text())
    return compress(load_file(source / "model.safetensors"), config, folder, preset, **weights)[0]


def rounding(module):
    return {matrix.format.eight_bit_inputs for matrix in multiplied(module)}


@pytest.mark.parametrize(
    ("preset", "kinds"), [("W8A8", ("int8",)), ("FP8_DYNAMIC", ("fp8",)), ("FP8", ("fp8",)), ("W8A16", ())]
)
def test_a_checkpoint_asks_through_its_input_activations(tmp_path, preset, kinds):
    folder = quantized(tmp_path, preset, **({} if kinds else {"group_size": 16}))
    assert read_scheme(folder).rounded == kinds
    with Diffulex(folder, num_pages=8) as llm:
        assert rounding(llm.model.layers) == {bool(kinds) and torch.cuda.is_available()}


def test_the_option_wins_over_the_checkpoint_and_outlasts_an_update(tmp_path):
    folder = quantized(tmp_path, "W8A8")
    for asked in (False, True):
        with Diffulex(folder, num_pages=8, quantize_activations=asked) as llm:
            before = [plane.clone() for plane in llm.model.parameters()]
            llm.update_weights(folder)
            assert rounding(llm.model.layers) == {asked}
            assert all(map(torch.equal, before, llm.model.parameters()))


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_the_option_rounds_in_the_layers_but_not_in_the_head_or_a_router(kind):
    params, found = SamplingParams(0, 1, logprobs=0), []
    for asked in (None, True):
        with load("llada2", quantization=kind, quantize_activations=asked) as llm:
            mixture = llm.model.layers[-1].mlp
            assert rounding(mixture.experts) == rounding(llm.model.layers[0]) == {bool(asked)}
            assert rounding(mixture.router) == rounding(llm.model.head) == {False}
            found.append(llm.generate([[1, 2, 3]], params)[0].logprobs)
    assert found[0] != found[1]


def test_the_option_needs_weights_in_8_bits():
    with pytest.raises(UsageError, match="needs weights in int8 or fp8"):
        load("sdar", quantize_activations=True)
