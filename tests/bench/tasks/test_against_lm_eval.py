"""`diffulex bench` against lm-eval's own evaluator and its transformers model."""

import json

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from diffulex import Diffulex
from diffulex.bench.adapter import DiffulexLM
from diffulex.bench.tasks.catalog import BUILT_IN
from support import EOS, OUTSIDE_DATA
from support.bench import CHOICE_TASK, DEMO_DATA, lines, samples, summary
from support.models import copy_tokenizer, edit_json

GSM8K = OUTSIDE_DATA / "gsm8k"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A random Llama whose tokenizer adds a BOS, and which often writes special tokens."""
    folder = tmp_path_factory.mktemp("llama")
    copy_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    bos = tokenizer.bos_token
    processor = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {bos: {"id": bos, "ids": [tokenizer.bos_token_id], "tokens": [bos]}},
    }
    edit_json(folder / "tokenizer.json", post_processor=processor)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=320, initializer_range=0.3, eos_token_id=EOS, **sizes)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        model.lm_head.weight[tokenizer.pad_token_id] *= 3
    model.save_pretrained(folder)
    return str(folder)


def local(definition, tmp_path, **files):
    files = {split: str(path) for split, path in files.items()}
    data = {"data_files": files, "cache_dir": str(tmp_path / "cache")}
    return definition | {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": data}


def gsm8k(file, data, tmp_path):
    return local(load_yaml(BUILT_IN / "gsm8k" / file), tmp_path, test=data / "test.jsonl", train=data / "train.jsonl")


@pytest.fixture(autouse=True)
def no_survey_of_the_machine(monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def reference(model, definition, **settings):
    """The metrics, and each document's record."""
    manager = TaskManager(include_defaults=False)
    results = simple_evaluate(model, tasks=[definition], task_manager=manager, bootstrap_iters=0, **settings)
    metrics = {key: value for key, value in results["results"][definition["task"]].items() if "," in key}
    documents = {each["doc_id"]: each for each in results["samples"][definition["task"]]}
    return {key: value for key, value in metrics.items() if "stderr" not in key}, list(documents.values())


def assert_same_text(folder, metrics, documents):
    assert [(s["prompt"], s["response"]) for s in samples(folder)] == [
        (each["arguments"][0][0], each["resps"][0][0]) for each in documents
    ]
    assert next(iter(summary(folder)["tasks"].values()))["metrics"] == metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "settings", "add_bos"),
    [
        ("gsm8k.yaml", {}, None),
        ("gsm8k.yaml", {"num_fewshot": 1}, False),
        ("gsm8k.yaml", {"num_fewshot": 2, "apply_chat_template": True, "system_instruction": "Be brief."}, True),
        ("gsm8k-cot.yaml", {"num_fewshot": 1, "apply_chat_template": True, "fewshot_as_multiturn": False}, None),
    ],
)
def test_prompts_and_responses_are_those_of_the_hf_model(bench, llama, file, settings, add_bos):
    definition = gsm8k(file, DEMO_DATA, bench.folder)
    model = HFLM(llama, device="cpu", add_bos_token=add_bos)
    expected = reference(model, definition, limit=3, gen_kwargs={"max_gen_toks": 24}, **settings)
    settings = settings | {"add_bos_token": add_bos, "dataset_data_files": DEMO_DATA, "dataset_limit": 3}
    words = [f"eval.{key}={value}" for key, value in settings.items()]
    folder = bench("--model", llama, f"task={definition['task']}", "eval.max_tokens=24", *words)
    assert_same_text(folder, *expected)
    assert any(model.tokenizer.pad_token_id in sample["requests"][0]["token_ids"] for sample in samples(folder))


def test_stop_strings_and_a_prefilled_answer_are_those_of_the_hf_model(bench, llama):
    rows = lines(DEMO_DATA / "test.jsonl")[:8]
    task = {"doc_to_text": "{{question}}", "doc_to_target": "{{answer}}", "gen_prefix": "So:", "repeats": 2}
    task["generation_kwargs"] = {"until": ["e", "t", "a"], "max_gen_toks": 24, "do_sample": False}
    folder = bench("--model", llama, *bench.task("stops", rows, **task), "eval.apply_chat_template=true")
    definition = local({"task": "stops", "test_split": "test", **task}, bench.folder, test=bench.folder / "stops.jsonl")
    assert_same_text(folder, *reference(HFLM(llama, device="cpu"), definition, apply_chat_template=True))
    assert summary(folder)["finish_reasons"]["stop"] > 4
    assert len({request["seed"] for sample in samples(folder) for request in sample["requests"]}) == 16


def test_log_likelihoods_are_those_of_the_hf_model(bench, llama):
    rows = [
        {"question": row["question"], "choices": [row["answer"], "7", "none of them"], "label": index % 3}
        for index, row in enumerate(lines(DEMO_DATA / "test.jsonl")[:4])
    ]
    mutual = {"metric": "acc_mutual_info", "aggregation": "mean", "higher_is_better": True}  # it has empty contexts
    task = CHOICE_TASK | {"metric_list": [*CHOICE_TASK["metric_list"], mutual]}
    folder = bench("--model", llama, *bench.task("choice", rows, **task), "engine.page_size=4")
    definition = local(
        {"task": "choice", "test_split": "test", **task}, bench.folder, test=bench.folder / "choice.jsonl"
    )
    metrics, documents = reference(HFLM(llama, device="cpu"), definition)
    for sample, document in zip(samples(folder), documents, strict=True):
        logprobs, greedy = zip(*document["filtered_resps"], strict=True)
        assert [request["loglikelihood"] for request in sample["requests"]] == pytest.approx(logprobs, abs=2e-3)
        assert tuple(request["is_greedy"] for request in sample["requests"]) == greedy
    result = summary(folder)
    assert (result["tasks"]["choice"]["metrics"], result["accuracy"]) == (metrics, metrics["acc,none"])
    assert result["tpf"] is None


@pytest.mark.slow
@pytest.mark.parametrize("window", [16, 512])
def test_perplexity_is_that_of_the_hf_model(bench, llama, window):
    rows = lines(DEMO_DATA / "test.jsonl")[:2]
    task = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"}
    words = [*bench.task("rolling", rows, **task), "eval.add_bos_token=false", f"engine.max_model_len={window + 1}"]
    folder = bench("--model", llama, *words)
    definition = local(
        {"task": "rolling", "test_split": "test", **task}, bench.folder, test=bench.folder / "rolling.jsonl"
    )
    metrics, documents = reference(HFLM(llama, device="cpu", add_bos_token=False, max_length=window), definition)
    found = [sample["requests"][0] for sample in samples(folder)]
    assert [each["loglikelihood"] for each in found] == pytest.approx([d["resps"][0][0] for d in documents], abs=5e-3)
    assert all((each["nfe"] > 1) == (window == 16) for each in found)
    assert summary(folder)["tasks"]["rolling"]["metrics"] == pytest.approx(metrics, rel=1e-3)
    before = samples(folder)
    bench.command("bench", "--rescore", folder)
    assert samples(folder) == before
    assert "bits/byte" in bench.command("report", folder)
    with Diffulex(llama, max_model_len=window + 1) as llm:
        assert reference(DiffulexLM(llm, add_bos_token=False), definition)[0] == pytest.approx(metrics, rel=1e-3)


def test_the_adapter_gives_lm_evals_evaluator_what_the_command_gives(bench):
    definition = gsm8k("gsm8k.yaml", DEMO_DATA, bench.folder) | {"task": "demo", "num_fewshot": 0}
    with Diffulex("demo", accept_threshold=0) as llm:
        expected = reference(DiffulexLM(llm, temperature=1), definition, limit=12)
        assert json.dumps(DiffulexLM(llm).get_model_info())
    assert_same_text(bench("engine.accept_threshold=0", "eval.temperature=1", "eval.dataset_limit=12"), *expected)
    failing = Diffulex("demo", decoding_strategy=bench.scripted({}).partition("=")[2])
    with pytest.raises(RuntimeError, match="Document 0 of demo failed"):
        reference(DiffulexLM(failing), definition, limit=2)
    assert failing.is_finished()


def test_lm_evals_seed_reaches_the_adapter_unless_it_has_its_own(bench):
    definition = gsm8k("gsm8k.yaml", DEMO_DATA, bench.folder) | {"num_fewshot": 0}

    def replies(lm, seed):
        return str([each["resps"] for each in reference(lm, definition, limit=2, torch_random_seed=seed)[1]])

    with Diffulex("demo") as llm:
        following, own = (DiffulexLM(llm, temperature=50, max_tokens=8, **more) for more in ({}, {"seed": 1}))
        assert replies(following, 2) != replies(following, 1) == replies(own, 2)


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.exists(), reason="needs a copy of GSM8K")
def test_smollm2_on_real_questions(bench):
    try:
        model = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"], local_files_only=True
        )
    except OSError:
        pytest.skip("needs HuggingFaceTB/SmolLM2-135M-Instruct in the Hub's cache")
    words = [f"eval.dataset_data_files={GSM8K}", "eval.dataset_limit=2", "eval.num_fewshot=1", "eval.max_tokens=10"]
    folder = bench("--model", model, "task=gsm8k", "engine.dtype=float32", *words)
    settings = {"limit": 2, "num_fewshot": 1, "gen_kwargs": {"max_gen_toks": 10}}
    hf = HFLM(model, device="cpu", dtype="float32")
    assert_same_text(folder, *reference(hf, gsm8k("gsm8k.yaml", GSM8K, bench.folder), **settings))


@pytest.mark.slow
@pytest.mark.parametrize("as_id", [False, True])
def test_what_follows_a_thought_is_that_of_the_hf_model(bench, llama, as_id):
    definition, settings = gsm8k("gsm8k.yaml", DEMO_DATA, bench.folder), {"limit": 6, "num_fewshot": 0}
    definition["generation_kwargs"]["max_gen_toks"] = 24
    words = ["--model", llama, "eval.dataset_limit=6", "eval.max_tokens=24"]
    whole = samples(bench(*words))
    end = whole[0]["requests"][0]["token_ids"][9] if as_id else "e"
    expected = reference(HFLM(llama, device="cpu", think_end_token=end), definition, **settings)
    folder = bench(*words, f"eval.think_end_token={end}")
    assert_same_text(folder, *expected)
    assert [sample["response"] for sample in samples(folder)] != [sample["response"] for sample in whole]
    with Diffulex(llama) as llm:
        assert_same_text(folder, *reference(DiffulexLM(llm, think_end_token=end), definition, **settings))


def test_a_stop_string_inside_a_thought_ends_nothing(bench):
    script = bench.scripted({"Question:": "Question: is it #### 9?</think> #### 7\nQuestion: #### 8"})
    (sample,) = samples(bench(script, "eval.dataset_limit=1", "eval.think_end_token=</think>"))
    assert sample["response"] == "#### 7\n"
    assert "the vocabulary has" in bench.error("eval.think_end_token=999999")
