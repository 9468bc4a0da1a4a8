import dataclasses
import json
import re
import shutil
import types

import pytest

from diffulex import Diffulex, SamplingParams
from diffulex.bench.adapter import DiffulexLM
from diffulex.bench.analysis.summary import speed
from diffulex.bench.config import load_points
from diffulex.bench.runs.session import run
from diffulex.bench.tasks.queries import Query
from diffulex.profiler import ProfilerOptions
from support import adapter, checkpoint
from support.bench import DEMO_DATA, lines, samples, summary, untimed
from support.models import edit_json


@pytest.mark.slow
def test_with_no_arguments_the_bundled_model_meets_its_marks_and_shows_the_trade_off(bench):
    folder = bench()
    assert folder.parent == bench.folder / "benchmark_results"
    assert "not a GSM8K score" in bench.out
    careful, rash = summary(folder), summary(bench("engine.accept_threshold=0"))
    assert careful["samples"] == len(samples(folder)) >= 100
    assert careful["accuracy"] >= 0.85 and careful["tpf"] >= 2.5
    assert rash["accuracy"] <= careful["accuracy"] - 0.1 and rash["tpf"] > careful["tpf"]


def test_a_run_records_what_it_depends_on_and_its_config_repeats_it(bench, monkeypatch):
    bench.data("mine.jsonl", lines(DEMO_DATA / "test.jsonl")[:3])
    words = ["eval.dataset_data_files=mine.jsonl", "eval.temperature=1.5", "eval.seed=5", "eval.max_tokens=12"]
    folder = bench(*words, r"eval.system_instruction=In \${dollars}.")
    result = summary(folder)
    assert (result["format"], result["seed"], result["settings"]["engine.dtype"]) == (1, 5, "float32")
    assert result["versions"]["torch"] and result["versions"]["lm_eval"] and result["hardware"]["cpu"]
    assert sum(result["finish_reasons"].values()) == 3
    assert result["accuracy_interval"][0] <= result["accuracy"] <= result["accuracy_interval"][1]
    assert samples(folder)[0]["prompt"].startswith("In ${dollars}.")
    monkeypatch.chdir(folder)
    again = bench("--config", folder / "config.yaml")
    assert untimed(samples(again)) == untimed(samples(folder))
    assert all(summary(again)[key] == result[key] for key in ("settings", "data_hash", "prompt_hash"))


@pytest.mark.slow
def test_a_sampled_answer_depends_on_the_seed_and_its_document_alone(bench):
    def answers(*words):
        folder = bench("eval.temperature=3", "eval.max_tokens=12", *words)
        return [sample["response"] for sample in samples(folder)]

    four = answers("eval.dataset_limit=4")
    assert answers("eval.dataset_limit=2", "engine.max_num_reqs=1") == four[:2]
    assert answers("eval.dataset_limit=4", "eval.seed=1") != four


@pytest.mark.filterwarnings("ignore::diffulex.DiffulexWarning")
@pytest.mark.parametrize("chat", [False, True])
def test_the_library_and_the_benchmark_give_the_same_tokens_with_an_adapter(bench, chat):
    options = {"decoding_strategy": "d2f", "lora_path": adapter("llada-d2f"), "block_size": 4}
    words = [f"engine.{key}={value}" for key, value in options.items()] + [f"eval.apply_chat_template={chat}"]
    (sample,) = samples(bench("--model", checkpoint("llada"), *words, "eval.dataset_limit=1", "eval.max_tokens=12"))
    prompt, params = f"Question: {sample['doc']['question']}\nAnswer:", SamplingParams(0, 12)
    with Diffulex(checkpoint("llada"), **options) as llm:
        (output,) = llm.chat([{"role": "user", "content": prompt}], params) if chat else llm.generate([prompt], params)
    assert output.token_ids
    assert (sample["requests"][0]["token_ids"], sample["requests"][0]["nfe"]) == (output.token_ids, output.nfe)


def test_an_adapter_for_another_base_is_in_the_results_with_both_names(bench):
    lora = shutil.copytree(adapter("llada-d2f"), bench.folder / "d2f", copy_function=shutil.copyfile)
    edit_json(lora / "adapter_config.json", base_model_name_or_path="GSAI-ML/LLaDA-8B-Instruct")
    words = ["--model", checkpoint("llada"), "--lora-path", lora, "eval.dataset_limit=1", "eval.max_tokens=4"]
    result = summary(bench(*words))
    assert (result["model"]["name"], result["model"]["adapter_base"]) == (
        checkpoint("llada"),
        "GSAI-ML/LLaDA-8B-Instruct",
    )
    assert any("was made for GSAI-ML/LLaDA-8B-Instruct" in warning for warning in result["warnings"])


def test_throughput_counts_the_generated_tokens_over_the_engines_time(bench, monkeypatch):
    now = [0.0]
    step = Diffulex.step

    def slow_step(self):
        now[0] += 2
        return step(self)

    monkeypatch.setattr(Diffulex, "step", slow_step)
    monkeypatch.setattr("diffulex.bench.adapter.time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    data = bench.data("long.jsonl", [{"question": "~" * 100, "answer": "#### 1"}])
    folder = bench(bench.scripted({"": "~" * 10}), "engine.block_size=256", f"eval.dataset_data_files={data}")
    assert samples(folder)[0]["requests"][0]["prompt_tokens"] > 100
    assert [summary(folder)[key] for key in ("tokens", "seconds", "tokens_per_second")] == [10, 2, 5]


@pytest.mark.parametrize(("replicas", "seconds"), [(1, 0), (2, 60)])
def test_time_spent_scoring_counts_only_where_replicas_work_on_meanwhile(monkeypatch, replicas, seconds):
    now = [0.0]
    monkeypatch.setattr("diffulex.bench.adapter.time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    with Diffulex("demo", max_num_reqs=1) as llm:
        options = dataclasses.replace(llm.config.options, data_parallel_size=replicas)
        llm.config = dataclasses.replace(llm.config, options=options)
        lm = DiffulexLM(llm)
        for _ in lm.stream([Query(None, [5], SamplingParams(0, 2)) for _ in range(2)]):
            now[0] += 60
    assert lm.seconds == seconds


def test_a_profiled_run_leaves_a_trace_of_its_steps(bench):
    (point,) = load_points(None, ["eval.dataset_limit=1", "eval.max_tokens=4"])
    assert run([dataclasses.replace(point, profiler=ProfilerOptions(torch_profiler_dir="traces"))]) == 0
    (file,) = (bench.folder / "traces").iterdir()
    assert "aten::" in file.read_text()


def test_tpf_is_a_ratio_of_sums_and_the_mean_is_named_as_one():
    def sample(tokens, nfe):
        request = {"token_ids": [7] * tokens, "nfe": nfe, "positions_computed": 60, "preemptions": 0}
        return {"error": None, "elapsed": 1.0, "requests": [request | {"finish_reason": "eos"}]}

    figures = speed([sample(10, 10), sample(30, 5)])
    assert (round(figures["tpf"], 2), figures["mean_tpf"], figures["positions_per_token"]) == (2.67, 3.5, 3)


def test_gsm8k_verdicts_are_the_documented_ones_and_unparsed_replies_are_counted(bench):
    verdicts = {  # reply: (strict-match, flexible-extract)
        "#### 1,234": (1, 1),
        r"\boxed{1234}": (0, 1),
        "$1,234.00": (0, 0),
        "#### 7\nSo it is\n#### 1234": (0, 1),
        "I don't know": (0, 0),
    }
    keys = [f"<{index}>" for index in range(len(verdicts))]
    data = bench.data("gold.jsonl", [{"question": key, "answer": "#### 1234"} for key in keys])
    words = [bench.scripted(dict(zip(keys, verdicts, strict=True))), f"eval.dataset_data_files={data}"]
    folder = bench(*words)
    assert {sample["response"]: tuple(sample["metrics"].values()) for sample in samples(folder)} == verdicts
    result = summary(folder)
    assert (result["accuracy"], result["unparsed"]) == (0.6, 1)
    assert result["tasks"]["demo"]["unparsed_by_filter"] == {"strict-match": 3, "flexible-extract": 1}
    strict = summary(bench(*words, "eval.metric=strict-match"))
    assert (strict["accuracy"], strict["unparsed"]) == (0.2, 3)


@pytest.mark.slow
def test_a_failed_request_is_no_wrong_answer(bench):
    data = bench.data("two.jsonl", [{"question": key, "answer": "#### 5"} for key in ("<known>", "<unknown>")])
    folder = bench(bench.scripted({"<known>": "#### 5"}), f"eval.dataset_data_files={data}", status=1)
    assert "1 of 2 samples failed" in bench.err and "Scripted is at fault" in bench.err
    result = summary(folder)
    assert [result[key] for key in ("samples", "errors", "accuracy")] == [1, 1, 1.0]
    assert result["finish_reasons"] == {"eos": 1, "error": 1}
    assert [sample["score"] for sample in samples(folder)] == [1.0, None]
    nothing = summary(bench(bench.scripted({}), f"eval.dataset_data_files={data}", status=1))
    assert [nothing[key] for key in ("samples", "errors", "accuracy", "tpf")] == [0, 2, None, None]


@pytest.mark.slow
def test_a_prompt_is_never_truncated_and_a_short_context_is_announced(bench):
    assert re.search(r"Document 0 of demo: Its prompt of \d+ tokens", bench.error("engine.max_model_len=8"))
    assert "Document 0 of demo: The request can never fit" in bench.error("engine.num_pages=1", "eval.dataset_limit=1")
    result = summary(bench("engine.max_model_len=128", "eval.dataset_limit=2"))
    assert result["warnings"] == ["max_model_len 128 leaves less than max_tokens for 2 of 2 answers."]


def test_a_traced_run_explains_any_of_its_samples(bench):
    folder = bench("eval.trace=true", "eval.dataset_limit=3")
    traces = lines(folder / "traces.jsonl")
    assert [(t["index"], t["prompt"], t["text"]) for t in traces] == [
        (s["index"], s["prompt"], s["response"]) for s in samples(folder)
    ]
    assert all(len(trace["writes"]) > trace["visible_tokens"] > 0 for trace in traces)
    assert bench.command("bench", "--explain", folder, "--sample", 2).strip() == str(folder / "sample_2.html")
    assert json.dumps(traces[2]["prompt"]) in (folder / "sample_2.html").read_text()
    assert "no trace of sample 3" in bench.error("--explain", folder, "--sample", 3)
    plain = bench("eval.dataset_limit=1")
    assert not (plain / "traces.jsonl").exists()
    assert "eval.trace=true" in bench.error("--explain", plain)


@pytest.mark.slow
def test_no_run_overwrites_another(bench):
    small = ("eval.dataset_limit=1", "eval.max_tokens=4", "eval.output_dir=out")
    assert bench(*small, "--no-save-results") is None and not (bench.folder / "out").exists()
    assert len({bench(*small) for _ in range(3)}) == 3
    assert bench(*small, "--no-use-run-subdirectory") == bench.folder / "out"
    assert "holds a run.json already" in bench.error(*small, "--no-use-run-subdirectory")
    assert "Can't write to eval.output_dir" in bench.error(*small, "eval.output_dir=out/run.json")
