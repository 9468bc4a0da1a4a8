"""The original's engine options, in their own meaning."""

import pytest
import torch

from diffulex import Diffulex, DiffulexWarning, SamplingParams, UsageError
from diffulex.compat import from_original, names
from diffulex.compat.options import Translation, accept_original
from support import MASK, adapter, assert_golden, checkpoint, decode_file, script

pytestmark = pytest.mark.filterwarnings("ignore::diffulex.DiffulexWarning")

LLADA2 = {"model_name": "llada2_mini", "sampling_mode": "edit", "buffer_size": 1}
EDIT, DMAX = LLADA2 | {"decoding_strategy": "multi_bd"}, LLADA2 | {"decoding_strategy": "dmax"}


def translated(**options):
    return from_original("/nowhere", options)


def engine(name, **options):
    return Diffulex(checkpoint(name), **from_original(checkpoint(name), {"num_pages": 64, **options}))


def as_fast_dllm_v2(ours):
    return {
        "model_name": "fast_dllm_v2",
        "block_size": ours["sub_block_size"],
        "buffer_size": ours["block_size"] // ours["sub_block_size"],
        "fdv2_use_block_cache": ours["use_block_cache"],
        "accept_threshold": ours["accept_threshold"],
    }


def as_edit(ours):
    thresholds = {key: ours[key] for key in ("accept_threshold", "edit_threshold")}
    return EDIT | {key: ours[key] for key in ours if key not in thresholds} | {"decoding_thresholds": thresholds}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "respell"),
    [
        ("fast_dllm_v2.fast-dllm-v2", as_fast_dllm_v2),
        ("edit.llada2", as_edit),  # the original never passed edit_threshold on
        ("dmax.llada2", lambda ours: DMAX | ours),
        ("multi_bd.sdar", lambda ours: {"model_name": "sdar", "decoding_strategy": "multi_bd", **ours}),
        (
            "d2f.llada",
            lambda ours: {"model_name": "llada", "use_lora": True, "lora_path": adapter("llada-d2f"), **ours},
        ),
    ],
)
def test_the_originals_spelling_gives_the_authors_tokens(file, respell):
    golden = decode_file(file)
    with engine(golden["checkpoint"], **respell(golden["cases"][0]["options"])) as llm:
        for case in golden["cases"][::2]:
            llm.reconfigure(**translated(num_pages=64, **respell(case["options"])))
            (output,) = llm.generate([case["prompt_ids"]], SamplingParams(0, case["max_tokens"], trace=True))
            assert_golden(output, case)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"model_name": "dream"}, {"decoding_strategy": "d2f", "block_size": 32, "max_model_len": 2048}),
        ({"model_name": "sdar", "decoding_strategy": "fast_dllm"}, {"decoding_strategy": "multi_bd", "block_size": 32}),
        ({"model_name": "fast_dllm_v2", "block_size": 8}, {"block_size": 32, "sub_block_size": 8}),
        ({"model_name": "fast_dllm_v2"}, {"decoding_strategy": "fast_dllm_v2", "use_block_cache": True}),
        ({"model_name": "fast_dllm_v2", "decoding_strategy": "multi_bd", "block_size": 4}, {"block_size": 4}),
        (EDIT, {"model_name": "llada2", "decoding_strategy": "edit", "accept_threshold": 0.9, "edit_threshold": 0}),
        (DMAX | {"token_merge_weight": 0.5}, {"decoding_strategy": "dmax", "accept_threshold": 0.9}),
        ({"model_name": "llada", "token_stability_threshold": 0.5}, {"add_block_threshold": 1}),
        ({"model_name": "llada", "max_num_seqs": 3, "num_pages": -1}, {"max_num_reqs": 3, "num_pages": None}),
        ({"model_name": "llada", "use_lora": False, "lora_path": "x"}, {"lora_path": None}),
        ({"model_name": "llada", "lora_path": "x"}, {"lora_path": "x"}),
        ({"model_name": "dream", "mask_token_id": 151666}, {"mask_token_id": 151666}),
        (
            {"model_name": "diffusion_gemma", "mask_token_id": 4, "diffusion_gemma_stability_threshold": 2},
            {"decoding_strategy": "diffusion_gemma", "mask_token_id": None, "stability_threshold": 1},
        ),
        ({"model_name": "diffusion_gemma", "diffusion_gemma_t_min": 0.2}, {"t_min": 0.2, "block_size": None}),
        ({"model_name": "sdar", "decoding_strategy": "block"}, {"block_size": None, "accept_threshold": None}),
    ],
)
def test_keys_that_mean_other_things(theirs, ours):
    found = translated(**theirs)
    assert {key: found.get(key) for key in ours} == ours


def test_a_file_is_read_as_the_original_read_it_and_a_typed_value_wins():
    given = {"model_name": "fast_dllm_v2", "decoding_strategy": "d2f", "mask_token_id": 151666, "lora_path": "x"}
    keys = ("decoding_strategy", "mask_token_id", "lora_path")
    with pytest.warns(DiffulexWarning, match="adapter x is not loaded"):
        written = Translation("/nowhere", given, from_file=given).options
    assert [written.get(key) for key in keys] == ["fast_dllm_v2", None, None]
    assert [Translation("/nowhere", given).options[key] for key in keys] == ["d2f", 151666, "x"]


def test_a_model_without_a_name_is_detected():
    assert from_original(checkpoint("dream"), {})["decoding_strategy"] == "d2f"
    assert from_original(checkpoint("sdar"), {})["decoding_strategy"] == "block"
    assert from_original(checkpoint("fast-dllm-v2"), {"block_size": 4})["block_size"] == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (EDIT | {"buffer_size": 2}, "buffer_size 2 is not supported"),
        (DMAX | {"buffer_size": None}, "buffer_size 4 is not supported"),
        (DMAX | {"token_merge_mode": "iter_smooth_topk"}, "token_merge_mode iter_smooth_topk is not"),
        (DMAX | {"token_merge_renormalize": "false"}, "token_merge_renormalize False is not"),
        (DMAX | {"token_merge_weight": 0}, "token_merge_weight 0.0 is not"),
        (DMAX | {"dmax_sampler_fast_path": True}, "dmax_sampler_fast_path True is not"),
        (LLADA2, "sampling_mode edit needs"),
        ({"model_name": "llada", "use_lora": True}, "lora_path is empty"),
        ({"model_name": "fast_dllm_v2", "sub_block_size": 8}, "sub_block_size can't be mixed"),
        ({"model_name": "llada", "attn_imp": "x"}, "Did you mean 'attn_impl'"),
        ({"model_name": "llada", "decoding_thresholds": {"acept_threshold": 1}}, "Did you mean 'accept_threshold'"),
        ({"model_name": "llada", "decoding_thresholds": 0.9}, "must be a mapping"),
        ({"model_name": "llada", "block_size": "big"}, "block_size must be a whole number"),
        ({"model_name": "llada", "device_ids": "a,b"}, "device_ids must be a list"),
    ],
)
def test_what_would_change_the_output_and_cannot_be_honoured_is_an_error(options, message):
    with pytest.raises(UsageError, match=message):
        translated(**options)


def test_the_penalty_reaches_the_editing_strategy():
    assert translated(**EDIT, penalty_lambda=0.5) == translated(**EDIT) | {"penalty_lambda": 0.5}


def test_what_has_no_effect_is_listed_once():
    idle = dict.fromkeys(names.INTERNALS, 1) | {"penalty_lambda": 1, "dmax_sampler_fast_path": True}
    with pytest.warns(DiffulexWarning) as caught:
        found = translated(model_name="llada", **idle)
    assert found == translated(model_name="llada")
    assert [str(each.message).partition(": ")[2] for each in caught] == [", ".join(sorted(idle)) + "."]


def test_our_own_options_are_left_alone_and_so_is_a_strategy_that_shares_a_name(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import dataclass\nfrom diffulex.strategies.block import BlockDiffusion\n"
        "@dataclass(frozen=True, kw_only=True)\nclass Mine(BlockDiffusion):\n    remask_threshold: float = 0\n"
    )
    mine = {"decoding_strategy": f"{tmp_path / 'mine.py'}:Mine", "remask_threshold": 0.3}
    for ours in ({"decoding_strategy": "fast_dllm_v2", "block_size": 8}, mine):
        assert accept_original("/nowhere", ours) == ours
    assert translated(model_name="sdar", **mine)["remask_threshold"] == 0.3
    assert accept_original("/nowhere", EDIT)["decoding_strategy"] == "edit"


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        (0, {"tensor_parallel_size": 4, "data_parallel_size": 2, "device_ids": [0, 2]}, (1, 1, None)),
        (3, {"tensor_parallel_size": 4, "data_parallel_size": 2}, (2, 1, None)),
        (8, {"tensor_parallel_size": 2, "data_parallel_size": 2, "device_start": 4}, (2, 2, "cuda:4")),
        (8, {"tensor_parallel_size": 2, "data_parallel_size": 4, "device_ids": "2,3"}, (2, 1, "cuda:2")),
    ],
)
def test_parallel_sizes_are_lowered_to_the_machine(monkeypatch, gpus, asked, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    found = from_original(checkpoint("sdar"), {"model_name": "sdar", "decoding_strategy": "multi_bd", **asked})
    assert (found["tensor_parallel_size"], found["data_parallel_size"], found.get("device")) == expected
    if gpus:
        with pytest.raises(UsageError, match="must be consecutive"):
            translated(model_name="sdar", device_ids=[0, 2])


@pytest.mark.parametrize("strategy", ["d2f", "multi_bd"])
@pytest.mark.parametrize(("limits", "tokens"), [((64, 2048), 64), ((256, 2048), 256), ((256, 100), 60)])
def test_every_position_within_the_limit_is_finished(strategy, limits, tokens):
    llm = engine("sdar", model_name="sdar", decoding_strategy=strategy, max_model_len=limits[1])
    (output,) = script(llm, lambda row: {7: 0.99}).generate([[1] * 40], SamplingParams(0, limits[0]))
    assert output.token_ids == [7] * tokens
    assert MASK not in output.full_response


def test_an_easy_opening_puts_no_cap_on_the_steps():
    llm = engine("sdar", model_name="sdar", decoding_strategy="multi_bd", buffer_size=1, auto_max_nfe_warmup_steps=8)
    script(llm, lambda row: {7: 0.99 if row < 32 * 9 else 0.5})
    (output,) = llm.generate([[1] * 32], SamplingParams(0, 32 * 10))
    assert (len(output.token_ids), output.nfe) == (320, 8 + 64)


def test_sdar_honours_its_threshold_and_says_how_to_repeat_old_runs():
    options = {"model_name": "sdar", "decoding_strategy": "multi_bd", "block_size": 4, "buffer_size": 1}
    with pytest.warns(DiffulexWarning, match="ran SDAR with 0.95"):
        engines = [engine("sdar", accept_threshold=threshold, **options) for threshold in (0.5, 0.95)]
    outputs = [script(llm, lambda row: {7: 0.8}).generate([[1] * 4], SamplingParams(0, 4))[0] for llm in engines]
    assert [output.nfe for output in outputs] == [1, 4]
