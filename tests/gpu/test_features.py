"""Every feature on a card, through its graphs. The same tests run on a CPU, through the graphs' padding."""

import dataclasses
import json
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file

from diffulex import Diffulex, Hook, SamplingParams
from support import (
    DECODE_FILES,
    GOLDEN,
    ROOT,
    adapter,
    answer,
    checkpoint,
    decode_file,
    engine_of,
    load,
    load_for,
    run_golden,
)
from support.gemma_oracle import build_gemma
from support.models import copy_of, edit_tensors

PROMPTS = [list(range(5, 42)), [7, 9, 4], list(range(100, 120))]
GREEDY = SamplingParams(0, 8, ignore_eos=True, seed=0, decoding_options={"block_size": 4})
SMALL = {"max_model_len": 256, "max_num_reqs": 8, "max_num_batched_tokens": 256}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def graphed(llm):
    runner = engine_of(llm).runner
    if runner.device.type == "cpu":
        runner.capture(lambda run: run)
    assert runner.graphs is not None
    return llm


def on(device, name, **options):
    return graphed(load(name, device=device, **SMALL, **options))


def answers(llm, params=GREEDY):
    outputs = llm.generate(PROMPTS, params)
    assert [output.error for output in outputs] == [None] * len(outputs)
    return [answer(output) for output in outputs]


def exact_answers(name, params=GREEDY, **options):
    with load(name, kernels="torch", **options) as llm:
        return answers(llm, params)


def first_logits(llm):
    """A hook sees them after the forward's graph, since the head's own keeps none."""
    seen = []

    def keep(logits):
        seen.append(logits.cpu().clone())
        return logits

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Watched(type(llm.config.strategy())):
        def plan(self, seq, state):
            return dataclasses.replace(super().plan(seq, state), hook=Hook(keep))

    with warnings.catch_warnings(action="ignore"):
        answers(llm, dataclasses.replace(GREEDY, max_nfe=1, decoding_strategy=Watched))
    return torch.cat(seen)


@pytest.mark.gpu
@pytest.mark.parametrize("name", DECODE_FILES)
def test_every_strategy_and_family_gives_its_golden_tokens(name):
    """With D2F's adapters, branches, hooks and soft inputs. tests/engine/test_graphs.py is its twin on a CPU."""
    file = decode_file(name)
    with graphed(load_for(file, device="cuda", max_num_batched_tokens=256)) as llm:
        run_golden(llm, file["cases"])


@pytest.mark.parametrize("merged", [False, True])
def test_d2f_with_its_adapter_merged_or_not(device, merged):
    file = decode_file("d2f.dream")
    with graphed(load_for(file, device=device, pre_merge_lora=merged, max_num_batched_tokens=256)) as llm:
        run_golden(llm, file["cases"][:2])


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("sdar", {"dtype": "bfloat16"}, 0.15),
        ("sdar", {"dtype": "float16"}, 0.02),
        ("sdar-moe", {"dtype": "bfloat16"}, 0.25),
        ("dream", {"dtype": "bfloat16", "lora_path": adapter("dream-d2f")}, 0.15),
        ("sdar", {"kv_cache_dtype": "int8"}, 0.15),
        ("sdar", {"quantization": "int8", "dtype": "bfloat16"}, 0.25),
        ("sdar-moe", {"quantization": "fp8"}, 0.5),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_lossy_setting_stays_near_float32(device, name, options, tolerance):
    """Random models magnify rounding, and a wrong kernel is off by about 1."""
    with on(device, name, **options) as llm, load(name, lora_path=options.get("lora_path")) as exact:
        got, expected = first_logits(llm), first_logits(exact)
    assert (got - expected).norm() / expected.norm() < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W4A16", "NVFP4"])
def test_a_quantised_checkpoint_gives_the_logits_of_its_recovered_weights(device, preset, tmp_path):
    pytest.importorskip("compressed_tensors")
    from support.compressed import compress

    folder, group = GOLDEN / "checkpoints/sdar", {"group_size": 16} if preset == "W4A16" else {}
    config = json.loads((folder / "config.json").read_text())
    packed, recovered = compress(load_file(folder / "model.safetensors"), config, tmp_path, preset, **group)
    with on(device, packed) as llm, load(recovered) as exact:
        torch.testing.assert_close(first_logits(llm), first_logits(exact), atol=0.05, rtol=0.01)


@pytest.mark.slow
def test_diffusion_gemma(device, tmp_path):
    build_gemma(tmp_path)
    params, options = SamplingParams(max_tokens=8, seed=0), {"max_denoising_steps": 3, "num_pages": 64, **SMALL}
    with (
        graphed(Diffulex(tmp_path, device=device, dtype="float32", **options)) as llm,
        Diffulex(tmp_path, device="cpu", **options) as exact,
        graphed(Diffulex(tmp_path, device=device, dtype="bfloat16", **options)) as halved,
    ):
        assert answers(llm, params) == answers(exact, params)
        assert all(ids for ids, *_ in answers(halved, dataclasses.replace(params, ignore_eos=True)))


def test_a_seed_draws_the_same_tokens_and_log_probabilities_on_any_device(device):
    params = dataclasses.replace(GREEDY, temperature=0.9, top_p=0.9, top_k=40, logprobs=2, n=2)
    with on(device, "sdar") as llm, load("sdar", kernels="torch") as exact:
        for got, expected in zip(llm.generate(PROMPTS, params), exact.generate(PROMPTS, params), strict=True):
            assert answer(got) == answer(expected)
            assert got.logprobs == pytest.approx(expected.logprobs, abs=2e-3)


def test_speculation_changes_no_token(device):
    with on(device, "sdar", speculative_steps=3) as llm:
        assert [ids for ids, *_ in answers(llm)] == [ids for ids, *_ in exact_answers("sdar")]
        assert engine_of(llm).runner.graphs._mixed.any()


@pytest.mark.slow
def test_each_request_of_a_batch_has_its_own_adapter(device):
    names = [None, "dream-qv", "dream-rslora"]
    with on(device, "dream", decoding_strategy="d2f") as llm:
        for name in names[1:]:
            llm.load_adapter(name, adapter(name))
        got = answers(llm, [dataclasses.replace(GREEDY, adapter=name) for name in names])
    for index, name in enumerate(names):
        assert got[index] == exact_answers("dream", decoding_strategy="d2f", lora_path=name and adapter(name))[index]


def test_graphs_follow_updated_weights_through_sleep(device, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    change = {name: -load_file(GOLDEN / "checkpoints/sdar/model.safetensors")[name]}
    edit_tensors((changed := copy_of(GOLDEN / "checkpoints/sdar", tmp_path)) / "model.safetensors", change)
    with on(device, "sdar") as llm:
        before = answers(llm)
        llm.update_weights(change.items())
        assert before != answers(llm) == exact_answers(changed)
        llm.sleep()
        llm.update_weights(checkpoint("sdar"))
        llm.wake_up()
        assert answers(graphed(llm)) == before


@pytest.mark.gpu
def test_an_engine_outlives_the_graphs_of_many_others():
    from diffulex.engine.run.recorder import cuda_recorder

    x = torch.ones(64, 4096, device="cuda")
    with on("cuda", "sdar") as llm:
        before = answers(llm)
        for _ in range(70):
            cuda_recorder()(lambda: x @ x.T)()
        assert answers(llm) == before


@pytest.mark.slow
def test_these_tests_need_none_of_the_benchmarks_or_the_servers_libraries():
    program = (
        "import sys, pytest; sys.modules.update(dict.fromkeys(['hydra', 'lm_eval', 'fastapi']));"
        "sys.exit(pytest.main(['-q', '--disable-plugin-autoload', 'tests/gpu', '-k', 'cpu and speculation']))"
    )
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
