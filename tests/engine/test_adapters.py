"""Adapters by request, held to engines of their own."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from diffulex import SamplingParams, UsageError
from diffulex.engine.run import decoder_runner as runner
from support import adapter, checkpoint, drain, engine_of, load
from support.graphs import rerun
from support.models import ADAPTERS, CHECKPOINTS, adapt, copy_of, edit_json, edit_tensors, skeleton
from support.updates import NAMES, OPTIONS, PROMPT, answers, assert_same, check_adapters, own_answer

pytestmark = pytest.mark.filterwarnings("ignore:.*(not trained for|save_embedding_layers|tie_word_embeddings)")


@pytest.mark.parametrize(
    "options", [{"kernels": "torch"}, {}, {"quantization": "fp8"}, {"speculative_steps": 2}], ids=str
)
def test_each_request_gets_the_tokens_of_its_own_engine(options):
    check_adapters(load("dream", **OPTIONS, **options), **options)


def test_in_padded_batches():
    llm = load("dream", max_num_batched_tokens=48, **OPTIONS)
    engine_of(llm).runner.capture(rerun)
    check_adapters(llm)


def test_a_named_adapter_takes_the_place_of_the_engines_own():
    llm = load("dream", lora_path=adapter("dream-d2f"), **OPTIONS)
    llm.load_adapter("qv", adapter("dream-qv"))
    assert_same(answers(llm, [None, "qv"]), [own_answer("dream-d2f"), own_answer("dream-qv")])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llada", {"target_modules": ["ff_out"]}),
        ("sdar", {"target_modules": ["o_proj", "lm_head", "up_proj"], "lora_bias": True}),
        ("sdar-moe", {"target_modules": ["gate"]}),
        ("llada2", {"target_modules": r".*(query_key_value|shared_experts\.up_proj)"}),
    ],
    ids=str,
)
def test_on_the_head_a_router_a_packed_matrix_and_with_a_bias(tmp_path, name, settings):
    model, llm = adapt(skeleton(CHECKPOINTS / name), tmp_path, **settings), load(name, **OPTIONS)
    [plain], [own] = answers(llm), answers(load(name, lora_path=tmp_path, pre_merge_lora=True, **OPTIONS))
    assert own != pytest.approx(plain, abs=2e-2)
    llm.load_adapter("saved", tmp_path)
    llm.load_adapter("live", model)
    assert_same(answers(llm, ["live", None, "saved"]), [own, plain, own])


def test_the_ops_of_a_forward_do_not_grow_with_the_adapters():
    class Count(TorchDispatchMode):
        ops = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.ops += 1
            return op(*args, **(kwargs or {}))

    llm, counts = load("dream", kernels="torch", enable_prefix_caching=False, **OPTIONS), []
    for names in (["a"] * 4, ["b", "c", "d", "e"]):
        for name in set(names):
            llm.load_adapter(name, adapter("dream-d2f"))
        for name in (None, *names):
            llm.add_request(PROMPT, SamplingParams(0, 4, adapter=name))
        with Count() as count:
            llm.step()
        counts.append(count.ops)
        drain(llm)
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("sdar", {"target_modules": ["q_proj"], "use_dora": True}, "DoRA"),
        ("sdar", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "whole tensors.*lm_head"),
        ("sdar-moe", {"target_modules": ["up_proj"]}, "routed experts"),
    ],
    ids=str,
)
def test_an_adapter_that_cannot_be_switched_is_refused(tmp_path, name, settings, reason):
    model, llm = adapt(skeleton(CHECKPOINTS / name), tmp_path, **settings), load(name)
    for source in (model, tmp_path):
        with pytest.raises(UsageError, match=f"switched by row.*{reason}"):
            llm.load_adapter("one", source)
    assert not llm.adapters
    llm.reconfigure(lora_path=tmp_path, device="cpu")
    with pytest.raises(UsageError, match=f"merged.*{reason}"):
        llm.update_weights(checkpoint(name))


def test_bad_input_is_named_and_harms_nothing(tmp_path):
    llm, broken = load("dream", **OPTIONS), copy_of(ADAPTERS / "dream-qv", tmp_path)
    name = "model.layers.1.self_attn.q_proj.lora_B.weight"
    edit_tensors(broken / "adapter_model.safetensors", {f"base_model.model.{name}": torch.full((64, 4), torch.nan)})
    llm.load_adapter("qv", adapter("dream-qv"))
    llm.add_request(PROMPT, SamplingParams(0, 4, adapter="qv"))
    for message, call in {
        f"NaN.*{name}": lambda: llm.load_adapter("nan", broken),
        "loaded already": lambda: llm.load_adapter("qv", adapter("dream-d2f")),
        "not an adapter": lambda: llm.load_adapter("base", checkpoint("dream")),
        "adapter folder .* doesn't exist": lambda: llm.load_adapter("gone", tmp_path / "gone"),
        "incomplete|no place": lambda: llm.load_adapter("other", adapter("llada-qv")),
        "non-empty string": lambda: llm.load_adapter(None, adapter("dream-qv")),
        "No adapter named 'vq'.*'qv'": lambda: answers(llm, ["vq"]),
        "No adapter named 'nan'": lambda: llm.unload_adapter("nan"),
        "1 of its requests": lambda: llm.unload_adapter("qv"),
    }.items():
        with pytest.raises(UsageError, match=message):
            call()
    llm.load_adapter("dream-d2f", adapter("dream-d2f"))
    assert_same(answers(llm, [None, "qv", "dream-d2f"]), map(own_answer, (None, "dream-qv", "dream-d2f")))


def test_a_sweep_over_adapters_loads_the_base_once(monkeypatch, tmp_path):
    expected, loads, load_model = {name: own_answer(name) for name in NAMES}, [], runner.load_model
    monkeypatch.setattr(runner, "load_model", lambda *args, **named: loads.append(1) or load_model(*args, **named))
    llm, options = load("dream", **OPTIONS), {"device": "cpu", "num_pages": 64, **OPTIONS}
    for name in NAMES[::-1]:
        llm.reconfigure(lora_path=name and adapter(name), **options)
        assert_same(answers(llm), [expected[name]])
    folder = copy_of(ADAPTERS / "dream-qv", tmp_path)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=checkpoint("dream"))
    llm.reconfigure(model=folder, **options)
    assert_same(answers(llm), [expected["dream-qv"]])
    assert len(loads) == 1
