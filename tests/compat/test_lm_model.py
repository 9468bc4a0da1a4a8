"""The lm-eval model "diffulex"."""

import base64
import json
import runpy
import sys

import datasets
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model, model_registry
from lm_eval.tasks import TaskManager

import diffulex_bench
from diffulex import Diffulex, DiffulexWarning, SamplingParams, UsageError
from support import checkpoint
from support.bench import DEMO_DATA, lines

pytestmark = pytest.mark.filterwarnings("ignore::diffulex.DiffulexWarning")

MODEL = checkpoint("fast-dllm-v2")
THRESHOLDS = "b64json:" + base64.urlsafe_b64encode(b'{"accept_threshold": 0.4, "add_block_threshold": 0.1}').decode()
ARGS = f"pretrained={MODEL},model_name=fast_dllm_v2,block_size=4,buffer_size=2,decoding_thresholds={THRESHOLDS}"
OURS = {"block_size": 8, "sub_block_size": 4, "accept_threshold": 0.4, "use_block_cache": True}


def create(args, **added):
    return get_model("diffulex").create_from_arg_string(args, added)


def test_lm_evals_own_models_stay():
    assert "hf" in model_registry


def own_task(tmp_path, monkeypatch, args):
    data = {"data_files": {"test": str(DEMO_DATA / "test.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"include": f"{diffulex_bench.TASKS}/gsm8k_sdar.yaml", "task": "local", "dataset_path": "json"}
    (tmp_path / "local.yaml").write_text(yaml.safe_dump(task | {"dataset_name": None, "dataset_kwargs": data}))
    # Indexing lm-eval's own tasks takes many seconds.
    build = TaskManager.__init__
    monkeypatch.setattr(TaskManager, "__init__", lambda self, **named: build(self, **named, include_defaults=False))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    return ["--model", "diffulex", "--model_args", args, "--tasks", "local", "--include_path", str(tmp_path)]


def lm_eval(monkeypatch, out, *words):
    """Gives the samples that its command line logs."""
    monkeypatch.setattr(sys, "argv", ["lm-eval", *words, "--limit", "2", "--log_samples", "--output_path", str(out)])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("diffulex_bench.lm_eval_model", run_name="__main__")
    return lines(next(out.rglob("samples_*.jsonl")))


@pytest.mark.slow
def test_lm_evals_command_line_runs_a_task_with_the_originals_model_args(tmp_path, monkeypatch):
    args = f"{ARGS},max_model_len=200,max_new_tokens=4,wait_ready=True,dtype=auto,save_dir={tmp_path / 'saved'}"
    logged = lm_eval(monkeypatch, tmp_path / "out", *own_task(tmp_path, monkeypatch, args))
    prompts = [each["arguments"]["gen_args_0"]["arg_0"] for each in logged]
    llm = Diffulex(MODEL, max_model_len=200, **OURS)
    outputs = llm.generate(prompts, SamplingParams(0, 8192))
    texts = [llm.tokenizer.decode(output.token_ids, skip_special_tokens=True) for output in outputs]
    assert [each["resps"][0][0] for each in logged] == texts
    assert json.loads((tmp_path / "saved" / "0x1_truncated_responses.json").read_text()) == texts
    stats = json.loads((tmp_path / "saved" / "diffulex_stats.json").read_text())
    assert stats["total_nfe"] == sum(output.nfe for output in outputs)
    results = json.loads(next((tmp_path / "out").rglob("results_*.json")).read_text())
    assert results["results"]["local"]["exact_match,none"] == 0


@pytest.mark.slow
def test_the_seed_of_lm_evals_command_line_reaches_the_samples(tmp_path, monkeypatch):
    words = own_task(tmp_path, monkeypatch, f"{ARGS},max_model_len=200")
    replies = []
    for run, seed in enumerate("121"):
        sampled = ["--gen_kwargs", "do_sample=True,temperature=5,max_gen_toks=8", "--seed", seed]
        replies.append([each["resps"] for each in lm_eval(monkeypatch, tmp_path / f"out{run}", *words, *sampled)])
    assert replies[0] == replies[2] != replies[1]


def test_generation_settings_are_fallbacks_for_the_tasks():
    with pytest.warns(DiffulexWarning, match="no effect here: add_block_threshold, max_length, trust_remote_code"):
        lm = create(f"{ARGS},max_new_tokens=3,ignore_eos=True,max_length=9,trust_remote_code=True", batch_size=1)
    asked = [Instance("generate_until", {}, ("Tom has", own), 0) for own in ({}, {"max_gen_toks": 5})]
    lengths = {query.params.max_tokens: len(out.token_ids) for query, out in lm.stream(lm.translator.queries(asked))}
    assert lengths == {3: 3, 5: 5}


def test_choices_get_real_loglikelihoods():
    asked = [Instance("loglikelihood", {}, ("Tom has", choice), 0) for choice in (" 3 pens", " no hat")]
    (first, _), (second, _) = create(f"{ARGS},mc_num=4").loglikelihood(asked)
    assert max(first, second) < 0
    assert first != second


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("model_name=sdar", "needs pretrained"),
        (f"{ARGS},max_new_token=3", "Did you mean 'max_new_tokens'"),
        (f"{ARGS},temperature=hot", "temperature must be"),
        (f"pretrained={MODEL},decoding_thresholds=b64json:!", "not JSON in URL-safe base64"),
    ],
)
def test_bad_model_args_are_refused(args, message):
    with pytest.raises(UsageError, match=message):
        create(args)


def test_think_end_token_is_a_model_argument():
    request = Instance("generate_until", {}, ("How many?", {"until": [], "max_gen_toks": 16}), 0)
    (whole,) = create(ARGS).generate_until([request])
    end = next(letter for letter in whole if letter.isalpha())
    assert create(f"{ARGS},think_end_token={end}").generate_until([request]) == [whole.rpartition(end)[2].lstrip()]
