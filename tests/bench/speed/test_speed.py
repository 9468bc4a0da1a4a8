import dataclasses
import json
import shutil

import pytest
import torch

from diffulex import Diffulex
from diffulex.bench.speed import floor, host, llama_cpp, stock
from diffulex.bench.speed.floor import Product, counting_products
from diffulex.bench.speed.formats import FORMATS, Variant
from diffulex.bench.speed.run import Bench
from diffulex.bench.speed.shapes import SHAPES, WEIGHTS, Shape, write_checkpoint
from diffulex.bench.speed.survey import SURVEYED, Survey
from diffulex.bench.speed.works import RIVALS, WORKS, Work
from diffulex.cli import main
from diffulex.kernels import Format
from diffulex.loading import drawn
from diffulex.loading.tensor_files import read_tensors

FLOAT = Format("float32")
TINY = SHAPES["tiny"]
SMALL = Work(requests=2, shared=8, prompt=4, tokens=8, block=4, steps_per_block=2, rivals=RIVALS[:2])
TINY_SIZES = {key: TINY.config[key] for key in TINY.config if key.endswith(("_size", "_heads", "_layers", "_dim"))}
FEW_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def shrunk(name):
    config = SHAPES[name].config
    if "d_model" in config:
        sizes = {"d_model": 32, "mlp_hidden_size": 64, "n_layers": 2, "n_heads": 4, "vocab_size": 512}
    elif "text_config" in config:
        own = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8, "global_head_dim": 16}
        sizes = {"text_config": config["text_config"] | TINY_SIZES | own}
    else:
        sizes = TINY_SIZES | (FEW_EXPERTS if "num_experts" in config else {})
    return dataclasses.replace(SHAPES[name], config=config | sizes)


@pytest.fixture(autouse=True)
def short_rings(monkeypatch):
    monkeypatch.setattr(floor, "_RING_BYTES", 2**22)


def speed(*flags):
    return main(["speed", "--shape", "tiny", "--device", "cpu", "--rounds", "1", *map(str, flags)])


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("135M", 0.135),
        ("1.7B", 1.72),
        ("8B", 8.19),
        ("LLaDA2-mini", 16.26),
        ("LLaDA-8B", 8.02),
        ("DiffusionGemma", 25.2),
    ],
)
def test_shapes_have_their_published_sizes(name, billions):
    assert SHAPES[name].parameters() / 1e9 == pytest.approx(billions, rel=0.005)


@pytest.mark.parametrize(
    ("shape", "full_attention"),
    [(TINY, False), (TINY, True), (shrunk("small-MoE"), False)],
    ids=["sdar", "dream", "moe"],
)
def test_transformers_gives_the_engines_tokens(shape, full_attention, tmp_path):
    race = Bench(shape, tmp_path, "cpu", "float32", 2).race(
        dataclasses.replace(SMALL, full_attention=full_attention), RIVALS
    )
    assert [(race.timings[rival].agreeing, race.timings[rival].answers) for rival in SMALL.rivals] == [(4, 4)] * 2
    assert race.distinct_tokens > 4


def test_a_family_that_transformers_lacks_says_so(tmp_path):
    work = dataclasses.replace(SMALL, rivals=("transformers", "floor"))
    race = Bench(shrunk("LLaDA2-mini"), tmp_path, "cpu", "float32", 1).race(work, RIVALS)
    assert list(race.timings) == ["diffulex", "floor"] and list(race.left_out) == ["transformers"]


def test_the_floor_counts_what_the_engine_multiplies(tmp_path):
    write_checkpoint(shrunk("small-MoE"), tmp_path / "model")
    work = Work(prompt=8, tokens=4, block=4, steps_per_block=2)
    with Diffulex(tmp_path / "model", device="cpu", **work.options()) as llm, counting_products() as products:
        work.generate(llm, work.prompts(512, 0))

    def rows(inputs, outputs):
        return sum(each.rows * count for each, count in products.items() if each[1:3] == (inputs, outputs))

    computed, predicted = 12 + 4, 4 + 2
    assert products[Product(4, 32, 512, FLOAT)] == products[Product(2, 32, 512, FLOAT)] == 1
    assert rows(32, 64) == 2 * computed  # q/k/v in both layers
    assert rows(8, 32) == 2 * (computed + predicted)  # two experts for a row, and the last layer skips rows


@pytest.mark.slow
def test_the_command_writes_a_table_results_and_a_trace(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(host, "HOST_WORKS", [SMALL])
    monkeypatch.setitem(WORKS, "block-4", dataclasses.replace(SMALL, rivals=RIVALS))
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert speed("--work", "block-4", "host", "memory", "--json", tmp_path / "a", "--trace", tmp_path / "b") == 0
    table = capsys.readouterr().out
    assert "2 of 2 answers agree" in table and "llama-diffusion-cli is not on the PATH" in table
    saved = json.loads((tmp_path / "a").read_text())
    assert saved["format"] == 1 and list(saved["results"]) == ["block-4", "host", "memory"]
    assert saved["results"]["memory"]["peak"] > saved["results"]["memory"]["weights"]
    assert any(event["name"] == "aten::linear" for event in json.loads((tmp_path / "b").read_text())["traceEvents"])


@pytest.mark.slow
def test_a_survey_times_a_step_of_every_shape_and_goes_on_after_one_that_does_not_fit(tmp_path, capsys, monkeypatch):
    for name in dict(SURVEYED):
        monkeypatch.setitem(SHAPES, name, shrunk(name))
    monkeypatch.setitem(SHAPES, "huge", Shape({**TINY.config, "vocab_size": 10**12}, None))
    monkeypatch.setattr("diffulex.cli.speed.SURVEYED", [("huge", None), *SURVEYED])
    monkeypatch.setattr("diffulex.cli.speed.REQUESTS", (1, 3))
    assert main(["speed", "--survey", "--device", "cpu", "--json", str(tmp_path / "a")]) == 0
    saved = json.loads((tmp_path / "a").read_text())
    results = saved["results"]["survey"]
    assert saved["format"] == 1 and "GB free" in results.pop("huge")["left_out"] and len(results) == len(SURVEYED)
    for name, result in results.items():
        block = 256 if name == "DiffusionGemma" else 32
        assert [(step["requests"], step["rows"]) for step in result["steps"]] == [(1, block), (3, 3 * block)], name
        for step in result["steps"]:
            assert 0 < step["host"] < step["seconds"] and step["floor"] > 0
            assert list(step["kernels"].values()) == sorted(step["kernels"].values(), reverse=True)[:10]
    table = capsys.readouterr().out
    assert "huge: left out" in table and "8B-int8: one step" in table and table.count("costliest kernels") == 12


def test_the_d2f_shape_runs_its_adapter_beside_attention(tmp_path):
    write_checkpoint(shape := shrunk("LLaDA-8B-D2F"), tmp_path / "model")
    model = Survey(shape, tmp_path / "model", 1, {"device": "cpu"}).runner.model
    assert [len(layer.down) for layer in model.linears if layer.is_adapted] == [3 * 32, 32] * 2


def test_weights_are_never_written_and_do_not_depend_on_how_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(drawn, "_BLOCK", 32 * 7)
    write_checkpoint(TINY, tmp_path / "model")
    assert (tmp_path / "model" / WEIGHTS).stat().st_size < TINY.parameters() / 8
    one, other = (read_tensors(tmp_path / "model" / WEIGHTS)["model.embed_tokens.weight"] for _ in range(2))
    whole = one.rows(0, 512)
    assert torch.equal(whole, torch.cat([other.rows(*span) for span in [(0, 3), (3, 3), (3, 30), (30, 512)]]))
    assert len(whole.unique(dim=0)) == 512 and float(whole.float().std()) == pytest.approx(4 / 32**0.5, rel=0.05)


def test_rollouts_are_as_many_in_the_engine_as_in_transformers(tmp_path):
    work = dataclasses.replace(SMALL, answers=3, rivals=WORKS["rollouts"].rivals)
    timing = Bench(TINY, tmp_path, "cpu", "float32", 1).race(work, RIVALS).timings["transformers-batched"]
    assert timing.answers == timing.agreeing == 6 and work.describe().startswith("2 requests of 3 answers")


def test_sampling_is_timed_beside_greedy_decoding_and_transformers(monkeypatch, capsys):
    sampled = WORKS["sampled"]
    small = dataclasses.replace(SMALL, temperature=sampled.temperature, top_p=sampled.top_p, rivals=sampled.rivals)
    monkeypatch.setitem(WORKS, "sampled", small)
    assert speed("--work", "sampled") == 0
    table = capsys.readouterr().out
    assert "temperature 1, top-p 0.95" in table and "times as long" in table and "x its speed" in table
    assert "agree" not in table


@pytest.mark.slow
def test_each_format_runs_beside_its_own_rivals(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(WORKS, "block-4", dataclasses.replace(SMALL, rivals=("transformers", "floor")))
    assert speed("--work", "block-4", "--formats", *FORMATS, "--json", tmp_path / "a") == 0
    timings = json.loads((tmp_path / "a").read_text())["results"]["block-4"]["timings"]
    floats = [f"transformers{suffix}" for suffix in ("", "-bfloat16")]
    others = [f"{name}-{format}" for name in ("diffulex", "floor") for format in FORMATS]
    assert sorted(timings) == sorted(["diffulex", "floor", *floats, *others])
    assert timings["floor-int4"]["format"] == "int4" and "diffulex-int4 runs at" in capsys.readouterr().out


@pytest.mark.parametrize("format", [None, *FORMATS])
def test_the_stored_size_is_what_the_engine_holds(format, tmp_path):
    variant, shape = Variant("float32", format), Shape({**TINY.config, "hidden_size": 64, "head_dim": 16}, None)
    with Bench(shape, tmp_path, "cpu", "float32", 1)._engine(shape, variant, SMALL, eager=True) as llm:
        assert sum(each.nbytes for each in llm.model.parameters()) == variant.stored_bytes(shape)


def test_different_tokens_fail_the_run(monkeypatch, capsys):
    monkeypatch.setitem(WORKS, "block-4", SMALL)
    monkeypatch.setattr(stock, "_write_best", lambda block, *_: block.fill_(7))
    assert speed("--work", "block-4") == 1
    assert "tokens differ" in capsys.readouterr().err


@pytest.mark.skipif(bool(llama_cpp.why_not(torch.device("cpu"), torch.float32)), reason="llama.cpp is not installed.")
def test_llama_cpp_runs_the_converted_model(tmp_path):
    race = Bench(TINY, tmp_path, "cpu", "float32", 1).race(WORKS["full-attention"], ["llama.cpp"], FORMATS)
    assert all(race.timings[f"llama.cpp{kind}"].median > 0 for kind in ("", "-Q8_0", "-Q4_0"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rounds", 0], "at least 1"),
        (["--device", "tpu"], "device must be"),
        (["--json", "no/such/folder/a.json"], "Cannot write"),
        (["--work", "host", "--trace", "a.json"], "needs a timed work"),
        (["--shape", "DiffusionGemma", "--work", "block-4"], "don't apply to a survey"),
        (["--shape", "small-MoE", "--work", "full-attention"], "has no experts"),
    ],
)
def test_mistakes_are_short_messages(flags, message, capsys):
    assert speed(*flags) == 2
    assert message in capsys.readouterr().err


def test_a_shape_too_large_for_the_machine_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="GB free"):
        Bench(Shape({**TINY.config, "vocab_size": 10**12}, None), tmp_path, "cpu", "float32", 1).memory()
    assert not any(tmp_path.iterdir())


def test_the_caches_are_timed_beside_semi_ar(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("diffulex.bench.speed.caches.WORK", Work(prompt=96, tokens=16))
    assert main(["speed", "--shape", "tiny", "--work", "caches", "--rounds", "1", "--json", str(tmp_path / "out")]) == 0
    costs = json.loads((tmp_path / "out").read_text())["results"]["caches"]
    assert costs.pop("semi_ar")["positions"] == 112 and all(0 < its["positions"] < 56 for its in costs.values())
    assert len(costs) == 3 and "d2_cache" in capsys.readouterr().out
