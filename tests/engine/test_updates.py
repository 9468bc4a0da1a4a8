"""New weights in place, held to fresh engines."""

import json

import pytest
import torch

from diffulex import Diffulex, DiffulexWarning, SamplingParams, UsageError
from support import adapter, checkpoint, engine_of, load
from support.compressed import compress
from support.gemma_oracle import build_gemma
from support.models import CHECKPOINTS, adapt, edit_json, skeleton
from support.updates import OPTIONS, PROMPT, answers, assert_same, check_updates, fresh, own_answer, trained

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

NORM, HEAD = "model.norm.weight", "lm_head.weight"


@pytest.mark.parametrize(
    "options",
    [{"kernels": "torch"}, {}, {"dtype": "bfloat16"}, {"quantization": "int8"}, {"lora_path": "dream-d2f"}],
    ids=str,
)
def test_the_tokens_are_a_fresh_engines(tmp_path, options):
    options = options | {"lora_path": adapter(options["lora_path"])} if "lora_path" in options else options
    check_updates(load("dream", **OPTIONS, **options), tmp_path, **options)


@pytest.mark.parametrize("name", ["llada", "llada2", "sdar-moe", "a2d-qwen3"])
def test_one_tensor_at_a_time(tmp_path, name):
    (folder, tensors), llm = trained(name, tmp_path), load(name, **OPTIONS)
    for pair in tensors.items():
        llm.update_weights([pair])
    assert answers(llm) == answers(fresh(folder))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("a2d-qwen3", "Qwen3"), ("sdar-moe", "Qwen3Moe")])
def test_from_a_transformers_model_with_its_tied_head_and_stacked_experts(tmp_path, name, kind):
    import transformers

    (folder, _), llm = trained(name, tmp_path), load(name, **OPTIONS)
    expected = answers(fresh(folder))
    edit_json(folder / "config.json", model_type=getattr(transformers, f"{kind}Config").model_type)
    llm.update_weights(torch.nn.DataParallel(getattr(transformers, f"{kind}ForCausalLM").from_pretrained(folder)))
    assert answers(llm) == expected


@pytest.mark.slow
def test_from_diffusion_gemma_whose_encoder_shares_its_tensors(tmp_path):
    build_gemma(tmp_path / "old")
    model, params = build_gemma(tmp_path / "new", seed=1), SamplingParams(0, 4, seed=0, logprobs=0)
    llm, other = (Diffulex(tmp_path / name, max_denoising_steps=2, num_pages=16) for name in ("old", "new"))
    llm.update_weights(model)
    assert llm.generate([PROMPT], params)[0].logprobs == other.generate([PROMPT], params)[0].logprobs


@pytest.mark.slow
def test_from_one_quantised_checkpoint_to_another(tmp_path):
    folder, tensors = trained("sdar", tmp_path)
    for name, gain in (("old", 0.5), ("new", 1)):
        scaled, config = {n: t * gain for n, t in tensors.items()}, json.loads((folder / "config.json").read_text())
        (tmp_path / name).mkdir()
        compress(scaled, config, tmp_path / name, "W4A16_ASYM", group_size=16)
    llm = fresh(tmp_path / "old" / "quantized")
    llm.update_weights(tmp_path / "new" / "quantized")
    assert answers(llm) == answers(fresh(tmp_path / "new" / "quantized"))


@pytest.mark.parametrize("name", [None, "policy"])
def test_an_adapter_follows_its_training(tmp_path, name):
    llm, base = load("dream", **OPTIONS), CHECKPOINTS / "dream"
    model = adapt(skeleton(base), tmp_path, target_modules=["v_proj", "down_proj"])
    llm.load_adapter("qv", adapter("dream-qv"))
    llm.load_adapter(name, model) if name else llm.update_weights(model)
    factors = [pair for pair in model.named_parameters() if pair[1].requires_grad]
    for source, changed in ((model, factors), (factors[:3], factors[:3]), (tmp_path, factors)):
        before = answers(llm, [name])
        for _, factor in changed:
            factor.data.mul_(1.3)
        model.save_pretrained(tmp_path)
        llm.update_weights(source, name)
        expected = [*answers(fresh(base, lora_path=tmp_path)), own_answer("dream-qv")]
        assert_same(answers(llm, [name, "qv"]), expected)
        assert before[0] != pytest.approx(expected[0], abs=2e-2)
    llm.update_weights(adapter("dream-rslora"), name)  # other modules, ranks and scales
    assert_same(answers(llm, [name, "qv"]), [own_answer("dream-rslora"), own_answer("dream-qv")])


def test_a_faulty_update_is_named_and_writes_nothing():
    llm, good = load("a2d-qwen3", **OPTIONS), (NORM, torch.zeros(64))
    before, table = answers(llm), torch.ones(320, 64)
    for message, source in {
        "no place for: model.nrom.weight": [good, ("model.nrom.weight", torch.ones(64))],
        r"shape \[64, 320\]": [good, (HEAD, table.T)],
        "ties the two": [good, (HEAD, table), ("model.embed_tokens.weight", 2 * table)],
        "twice": [good, good],
        "torch.int64": [good, (HEAD, table.long())],
        "without its values": [good, (HEAD, table.to("meta"))],
        "no lora_path": [good, ("model.layers.0.mlp.up_proj.lora_A.default.weight", table)],
        "pairs, as named_parameters": [table],
        "not NoneType": None,
        "none of the model's tensors": iter(()),
        "another network": checkpoint("sdar-moe"),
    }.items():
        with pytest.raises(UsageError, match=message):
            llm.update_weights(source)
    with pytest.raises(UsageError, match="No adapter named 'policy'"):
        llm.update_weights([good], "policy")
    assert answers(llm) == before


def test_the_refusals():
    llm = load("dream", lora_path=adapter("dream-qv"), pre_merge_lora=True)
    for call in (lambda: llm.update_weights(adapter("dream-qv")), lambda: llm.load_adapter("a", adapter("dream-qv"))):
        with pytest.raises(UsageError, match="pre_merge_lora"):
            call()
    llm.add_request(PROMPT)
    for call in (lambda: llm.update_weights(checkpoint("dream")), llm.sleep):
        with pytest.raises(UsageError, match="1 requests are open"):
            call()


def test_reconfigure_keeps_the_updates_or_says_that_it_cannot(tmp_path):
    (folder, _), llm = trained("dream", tmp_path), load("dream")
    llm.update_weights(folder)
    llm.load_adapter("qv", adapter("dream-qv"))
    llm.sleep()
    llm.reconfigure(device="cpu", dtype="float32", **OPTIONS)
    expected = [answers(fresh(folder, lora_path=each))[0] for each in (None, adapter("dream-qv"))]
    assert_same(answers(llm, [None, "qv"]), expected)
    with pytest.warns(DiffulexWarning, match="without their updates"):
        llm.reconfigure(device="cpu", kernels="torch", **OPTIONS)
    assert_same(answers(llm), [own_answer(None)])
    assert not llm.adapters


def test_sleep_frees_the_pool_and_a_failed_waking_can_be_repeated(monkeypatch):
    llm = load("dream", **OPTIONS)
    llm.wake_up()
    before = answers(llm)
    llm.sleep()
    llm.sleep()
    assert engine_of(llm).runner.pool is None and llm.stats().num_pages == 0

    def full(*_):
        raise torch.OutOfMemoryError("Out of memory.")

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="still asleep"):
        patch.setattr(engine_of(llm).runner, "open_pool", full)
        llm.wake_up()
    with pytest.raises(UsageError, match="wake_up"):
        answers(llm)
    llm.wake_up()
    assert answers(llm) == before and llm.stats().finished == 2
