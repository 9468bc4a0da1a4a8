import pytest
import torch

from diffulex.contract.errors import UsageError
from support.gemma_oracle import CANVAS, TEXT_CONFIG, build_gemma
from support.models import copy_of, edit_json, inspect, load, logits_of, some_ids


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, build_gemma(folder)


def canvas_logits(model, context, canvas, signal):
    """Context and canvas in one flat batch."""
    ids = torch.cat([context, canvas])
    positions = torch.arange(len(ids))
    is_soft = positions >= len(context)
    # What the context rows are given as a signal must not matter.
    soft = torch.cat([torch.full((len(context), 64), torch.nan), signal])
    see = torch.where(is_soft, len(ids), positions + 1)
    anchors = positions.clamp(max=len(context))
    return logits_of(model, ids, see, anchors=anchors, soft=soft, is_soft=is_soft, wanted=positions[is_soft])


@pytest.mark.parametrize("length", [5, 11, 12, 13, 30])
@torch.inference_mode()
def test_two_steps_equal_transformers_around_the_window_of_12(gemma, length):
    folder, oracle = gemma
    model, context, canvas = load(folder), some_ids(length), some_ids(CANVAS, seed=1)
    inputs = {"input_ids": context[None], "decoder_input_ids": canvas[None]}

    first = oracle(**inputs).logits
    torch.testing.assert_close(canvas_logits(model, context, canvas, torch.zeros(8, 64)), first[0], atol=2e-4, rtol=0)

    second = oracle(**inputs, self_conditioning_logits=first).logits
    signal = model.expected_embedding(first[0].softmax(-1))
    torch.testing.assert_close(canvas_logits(model, context, canvas, signal), second[0], atol=2e-4, rtol=0)
    assert (second - first).abs().max() > 0.1


def test_a_batch_without_soft_rows_is_context(gemma):
    model, ids = load(gemma[0]), some_ids()
    none_soft = logits_of(model, ids, soft=torch.zeros(24, 64), is_soft=torch.zeros(24, dtype=torch.bool))
    torch.testing.assert_close(logits_of(model, ids), none_soft)


def test_layers_differ_in_their_kv_shapes(gemma):
    shapes = [(shape.kv_heads, shape.head_dim, shape.window) for shape in load(gemma[0]).attention_shapes]
    assert shapes == [(2, 16, 12), (2, 16, 12), (1, 32, None)]


def test_the_published_spelling_of_the_config_is_the_same_network(gemma, tmp_path):
    published = copy_of(gemma[0], tmp_path)
    edit_json(published / "config.json", text_config=TEXT_CONFIG)
    assert inspect(published).architecture == inspect(gemma[0]).architecture


def test_defaults_come_from_the_generation_config(gemma, tmp_path):
    folder = copy_of(gemma[0], tmp_path)
    settings = {"max_denoising_steps": 9, "t_max": 0.7, "t_min": 0.3, "stability_threshold": 0}
    edit_json(
        folder / "generation_config.json", **settings, sampler_config={"entropy_bound": 0.2}, eos_token_id=[1, 50]
    )
    info = inspect(folder)
    assert info.strategy_defaults == settings | {"canvas_length": 8, "entropy_bound": 0.2}
    assert info.stop_ids == {1, 50, 318}
    assert (info.default_strategy, info.self_conditioned, info.mask_token_id) == ("diffusion_gemma", True, None)
    with pytest.raises(UsageError, match="has no mask token"):
        inspect(folder, mask_token_id=3)
