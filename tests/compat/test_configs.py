"""The original's benchmark files and flags."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from diffulex import Diffulex, SamplingParams
from diffulex.bench.config import load_points
from diffulex.compat.configs import translate
from diffulex_bench.main import main
from support import MASK, OUTSIDE_DATA, adapter, checkpoint
from support.bench import DEMO_DATA, lines, samples, summary, untimed
from support.gemma_oracle import build_gemma

FILES = Path(__file__).parent / "files"
SHIPPED = OUTSIDE_DATA / "original-yamls"
DATA = ("--dataset-data-files", DEMO_DATA)
DREAM = ("--config", FILES / "d2f.yml", "--model-path", checkpoint("dream"), "--lora-path", adapter("dream-d2f"), *DATA)

WINDOW = {"add_block_threshold": 0.1, "semi_complete_threshold": 0.9, "accept_threshold": 0.95, "block_size": 32}
D2F = WINDOW | {"decoding_strategy": "d2f", "buffer_size": 4}
ONE_BLOCK = WINDOW | {"decoding_strategy": "multi_bd", "buffer_size": 1}
TWELVE = {
    "diffucoder_instruct_gsm8k": ("dream", D2F),
    "dream_base_gsm8k": ("dream", D2F),
    "example": ("dream", D2F | {"accept_threshold": 0.9, "lora_path": None}),
    "llada_instruct_gsm8k": ("llada", D2F | {"pre_merge_lora": False}),
    "fast_dllm_v2_gsm8k": ("fast-dllm-v2", {"block_size": 32, "sub_block_size": 8, "use_block_cache": True}),
    "fast_dllm_v2_multibd_gsm8k": (
        "fast-dllm-v2",
        {"decoding_strategy": "multi_bd", "block_size": 4, "buffer_size": 6},
    ),
    "sdar_chat_gsm8k": ("sdar", ONE_BLOCK | {"max_num_batched_tokens": 2048}),
    "sdar_moe_chat_gsm8k": ("sdar-moe", ONE_BLOCK | {"tensor_parallel_size": 1}),
    "llada2_mini_gsm8k": ("llada2", ONE_BLOCK),
    "llada2_mini_gsm8k_tp1_limit200_maxnfe2048": ("llada2", ONE_BLOCK),
    "llada2_mini_dmax_gsm8k": ("llada2", {"decoding_strategy": "dmax", "accept_threshold": 0.5, "block_size": 32}),
    "diffusion_gemma_gsm8k": (None, {"mask_token_id": None, "stability_threshold": 0, "t_min": 0.4, "t_max": 0.8}),
}


def settings(folder, section="engine"):
    return {key.partition(".")[2]: value for key, value in summary(folder)["settings"].items() if section in key}


def planned(bench, *words):
    """What --dry-run prints, as {key: (value, origin)}."""
    table = bench.command("bench", *words, "--dry-run").partition("\n\n")[0]
    return {row[0]: (row[1], " ".join(row[2:])) for row in map(str.split, table.splitlines()[2:])}


@pytest.mark.slow
@pytest.mark.skipif(not SHIPPED.is_dir(), reason="The original's own files are not part of this repository.")
@pytest.mark.parametrize("name", TWELVE)
def test_the_originals_own_files_load_unchanged_and_run(bench, name):
    file, (golden, expected) = SHIPPED / f"{name}.yml", TWELVE[name]
    written = yaml.safe_load(file.read_text())["engine"]
    assert sorted(path.stem for path in SHIPPED.glob("*.yml")) == sorted(TWELVE)
    with pytest.warns(UserWarning) as caught:
        assert load_points(str(file), translate=translate)[0].model == written["model_path"]
    assert sum("have no effect" in str(each.message) for each in caught) == 1

    if golden is None:
        build_gemma(bench.folder / "gemma")
    stand_in = ["--model-path", checkpoint(golden), "--mask-token-id", MASK] if golden else ["--model-path", "gemma"]
    stand_in += ["--lora-path", adapter(f"{golden}-d2f")] if written.get("use_lora") else []
    folder = bench("--config", file, *stand_in, *DATA, "--dataset-limit", 2, "--max-model-len", 216)
    assert {key: settings(folder)[key] for key in expected} == expected
    assert (summary(folder)["samples"], summary(folder)["errors"]) == (2, 0)
    assert summary(folder)["tokens"] > 0


def test_a_file_runs_as_the_library_does_and_writes_the_originals_result_files(bench):
    folder = bench(*DREAM)
    assert bench.err.count("have no effect here: attn_impl, dataset_split, mask_token_id, remask_threshold, tok") == 1
    assert "tensor_parallel_size 2 is lowered to 1" in bench.err
    assert folder.match("benchmark_results/run_*_gsm8k_diffulex")

    rows = samples(folder)
    options = {"add_block_threshold": 0.25, "semi_complete_threshold": 0.75, "accept_threshold": 0.5, "block_size": 8}
    llm = Diffulex(checkpoint("dream"), lora_path=adapter("dream-d2f"), max_model_len=208, **options)
    outputs = llm.generate([row["prompt"] for row in rows], SamplingParams(0, 8192))
    assert [row["requests"][0]["token_ids"] for row in rows] == [output.token_ids for output in outputs]

    stats = json.loads((folder / "diffulex_stats.json").read_text())
    assert (stats["total_samples"], stats["total_nfe"]) == (3, sum(output.nfe for output in outputs))
    assert stats["aggregate_tpf"] == outputs.tpf
    assert stats["tpf"] == pytest.approx(sum(outputs.request_metrics(index)["tpf"] for index in range(3)) / 3)
    assert stats["e2e_throughput_tok_s"] == summary(folder)["tokens_per_second"]
    assert [json.loads(path.read_text()) for path in folder.glob("0x*")] == [[row["response"] for row in rows]] * 3
    (results,), (logged,) = folder.glob("results_*.json"), folder.glob("samples_gsm8k_diffulex_*.jsonl")
    assert json.loads(results.read_text())["results"]["gsm8k_diffulex"]["exact_match,none"] == 0
    assert [(each["target"], each["resps"]) for each in lines(logged)] == [
        (row["doc"]["answer"].split("#### ")[1], [[row["response"]]]) for row in rows
    ]


def test_a_run_is_resumed_from_the_old_file_and_repeated_from_its_own(bench):
    folder = bench(*DREAM, "--dataset", "gsm8k_step_by_step", "--max-model-len", 128)
    first = untimed(samples(folder))
    (folder / "samples.jsonl").write_text("")
    (folder / "diffulex_stats.json").unlink()
    bench(*DREAM, "--dataset", "gsm8k_step_by_step", "--max-model-len", 128, "--resume", folder)
    assert untimed(samples(folder)) == first == untimed(samples(bench("--config", folder)))
    assert json.loads((folder / "diffulex_stats.json").read_text())["total_samples"] == 3
    (folder / "diffulex_stats.json").unlink()
    bench(f"eval.resume={folder}")
    assert (folder / "diffulex_stats.json").is_file()
    logged = lines(next(folder.glob("samples_*.jsonl")))
    assert [(each["filter"], each["exact_match"]) for each in logged] == [("final-answer", s["score"]) for s in first]


def test_a_flat_json_file_with_aliases_and_where_each_value_was_written(bench):
    file = FILES / "flat.json"
    found = planned(bench, "--config", file, "--model-path", checkpoint("llada2"), *DATA)
    assert found["engine.decoding_strategy"] == ("edit", f"{file}, line 4")
    assert found["engine.block_size"] == ("8", f"{file}, line 5")
    assert found["engine.accept_threshold"] == ("0.6", f"{file}, line 7")
    assert found["engine.edit_threshold"] == ("0.3", f"{file}, line 8")
    assert found["eval.dataset_limit"] == ("2", f"{file}, line 11")
    assert found["engine.pre_merge_lora"] == ("true", "the original's default")


def test_the_tasks_limit_and_temperature_win_and_the_effective_values_are_shown(bench):
    found = planned(bench, *DREAM, "--temperature", "0.7")
    assert (found["eval.max_tokens"], found["eval.temperature"]) == (("8192", "task"), ("0.0", "task"))
    assert "max_tokens is 8192, not 4" in bench.err
    assert "temperature is 0, not 0.7" in bench.err
    assert planned(bench, *DREAM, "eval.prefer_task_settings=false")["eval.max_tokens"][0] == "4"
    assert "task's own value" not in bench.err


def test_an_explicit_flag_wins_even_if_it_equals_a_default(bench):
    flags = "--tensor-parallel-size 1 --block-size 32 --ignore-eos --no-save-results --no-use-lora --dataset gsm8k_sdar"
    found = planned(bench, *DREAM, *flags.split(), "--engine-arg", "max_num_reqs=5", "--max-num-seqs", 6)
    expected = {"engine.tensor_parallel_size": "1", "engine.block_size": "32", "engine.max_num_reqs": "5"}
    expected |= {"eval.ignore_eos": "true", "eval.save_results": "false", "eval.dataset_name": "gsm8k_sdar"}
    assert {key: found[key] for key in expected} == {key: (expected[key], "command line") for key in expected}
    assert found["engine.lora_path"][0] == "null"
    flat = ("--config", FILES / "flat.json", "--model-path", checkpoint("llada2"), *DATA)
    found = planned(bench, *flat, "--decoding-strategy", "d2f", "--sampling-mode", "naive")
    assert found["engine.decoding_strategy"] == ("d2f", "command line")


def test_every_flag_of_the_original_is_known(bench):
    flags = """
        --log-file log --log-level INFO --model-name llada2_mini --mask-token-id 319 --pre-merge-lora
        --decoding-strategy dmax --sampling-mode edit --block-size 8 --buffer-size 1 --add-block-threshold 0.1
        --semi-complete-threshold 0.9 --accept-threshold 0.5 --edit-threshold 0 --remask-threshold 0.4
        --token-stability-threshold 0 --max-post-edit-steps 4 --token-merge-mode dmax_topk --token-merge-top-k 1
        --token-merge-weight 1 --token-merge-renormalize --temperature 0 --max-tokens 8192 --max-nfe 5
        --max-repetition-run 32 --ignore-eos --dataset gsm8k_llada2 --dataset-split test --dataset-limit 1
        --include-path= --output-dir out --no-use-run-subdirectory --save-results --no-confirm-run-unsafe-code
        --tensor-parallel-size 2 --data-parallel-size 2 --gpu-memory-utilization 0.5 --max-model-len 256
        --max-num-batched-tokens 256 --max-num-reqs 2 --page-size 8 --no-enable-prefix-caching --no-enforce-eager
        --profiler torch --torch-profiler-dir traces --profiler-record-shapes --profiler-memory
        --no-profiler-with-stack --profiler-delay-iterations 1 --profiler-max-iterations 1 --attn-impl triton
        --kv-cache-layout unified --moe-gemm-impl triton --moe-dispatcher-backend standard --expert-parallel-size 1
        --deepep-mode auto --deepep-num-max-dispatch-tokens-per-rank 256 --prefill-cudagraph-max-len 0
        --torch-compile-mode default --auto-max-nfe-warmup-steps 8 --auto-max-nfe-tpf-floor 1
        --enable-prefill-cudagraph --no-enable-full-static-runner --enable-torch-compile
        --no-enable-cudagraph-torch-compile --enable-vllm-layers --no-multi-block-prefix-full
    """
    model = ["--model-path", checkpoint("llada2"), "--tokenizer-path", checkpoint("llada2"), *map(str, DATA)]
    assert main([*model, *flags.split()]) == 0
    assert summary(bench.folder / "out")["finish_reasons"] == {"max_nfe": 1}
    assert len(list((bench.folder / "traces").glob("*.json"))) == 1


def test_a_file_can_be_swept_and_given_one_of_our_strategies(bench):
    folder = bench(*DREAM, "-m", "engine.decoding_thresholds.accept_threshold=0,1", "eval.dataset_limit=1")
    fast, slow = (point["nfe"] for point in json.loads((folder / "sweep.json").read_text())["points"])
    assert fast < slow
    found = planned(bench, *DREAM, "engine.decoding_strategy=fast_dllm_v1", "engine.cache=prefix")
    assert [found[f"engine.{key}"][0] for key in ("block_size", "accept_threshold", "cache")] == ["8", "0.5", "prefix"]


@pytest.mark.slow
def test_without_a_config_no_example_applies(bench, capsys):
    assert main([]) == 2
    assert "Name a model with --model-path" in capsys.readouterr().err
    command = [sys.executable, "-m", "diffulex_bench.main", "--model-path", checkpoint("dream"), *DATA, "--dry-run"]
    command += ["--decoding-strategy", "block_diffusion"]
    rows = [line.split()[:2] for line in subprocess.check_output(command, text=True).splitlines()]
    for row in ("eval.dataset_limit null", "engine.enforce_eager false", "eval.dataset_name gsm8k_diffulex"):
        assert row.split() in rows
    assert ["engine.decoding_strategy", "multi_bd"] in rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--config", FILES / "d2g.yml"), "d2g.yml doesn't exist"),
        ((*DREAM, "--decoding-strategy", "multibd"), "Did you mean 'multi_bd'"),
        ((*DREAM, "engine.decoding_strategy=multibd"), "Did you mean 'multi_bd'"),
        ((*DREAM, "--dataset", "gsm8k_difulex"), "Did you mean 'gsm8k_diffulex'"),
        ((*DREAM, "--engine-arg", "block_size"), "takes KEY=VALUE"),
        ((*DREAM, "engine.cache=dual"), "does not apply to the strategy d2f"),
        ((*DREAM, "strategy=block"), "take engine.NAME and eval.NAME"),
    ],
)
def test_a_mistake_on_the_command_line_is_refused(bench, words, message):
    assert re.search(message, bench.error(*words))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("engine:\n  model_path: /x\n  blok_size: 8", "line 3: Unknown option 'blok_size'. Did you mean 'block_size'"),
        ("model_path: /x\ndataset_limt: 8", "line 2: Unknown option 'dataset_limt'. Did you mean 'dataset_limit'"),
        ("model_path: /x\nmodel_name: dream\neval:\n  use_tdqm: 1", "line 4: Unknown eval option 'use_tdqm'"),
        ("model_path: /x\nengin:\n  block_size: 8", "line 2: Unknown section 'engin'"),
        ("model_path: /x\nmodel_name: llada2\ndecoding_strategy: dmax\nbuffer_size: 2", "line 4: buffer_size 2 is not"),
        ("engine: 3", "engine must be a mapping"),
        ("engine:\n  model_path: /x\n  0: 1", "Unknown option"),
    ],
)
def test_a_mistake_in_a_file_is_refused_with_its_line(bench, text, message):
    assert message in bench.error("--config", bench.write("old.yml", text))


def test_right_wrong_and_unparsed_replies_reach_the_results(bench):
    replies = {"Eva": "\\boxed{18}", "Tom": "\\boxed{7}", "Ann": "18 pens"}
    data = bench.write("GSM8K.json", json.dumps([{"question": key, "ground_truth_answer": "18"} for key in replies]))
    file = bench.write("old.yml", f"model_path: demo\ndataset_data_files: {data}")
    folder = bench("--config", file, bench.scripted(replies))
    assert [(row["answer"], row["score"]) for row in samples(folder)] == [("18", 1), ("7", 0), ("[invalid]", 0)]
    assert summary(folder)["unparsed"] == 1
    results = json.loads(next(folder.glob("results_*.json")).read_text())["results"]["gsm8k_diffulex"]
    assert [results["exact_match,none"], results["exact_match_stderr,none"]] == pytest.approx([1 / 3, 1 / 3])
