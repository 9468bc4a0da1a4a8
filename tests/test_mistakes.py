"""A newcomer's first mistakes get a message that says what to do."""

import inspect
from dataclasses import dataclass

import pytest
import torch

from diffulex import Diffulex, DiffulexWarning, SamplingParams, UsageError, option
from diffulex.bench.adapter import DiffulexLM
from diffulex.strategies.block import BlockDiffusion
from support import checkpoint, load


@pytest.fixture(scope="module")
def llm():
    return load("sdar")


def test_a_strategys_exception_names_its_line_and_what_a_prediction_holds(llm):
    @dataclass(frozen=True)
    class NoWants(BlockDiffusion):
        def denoise(self, seq, block, prediction):
            return prediction.entropy[seq.first_masked]

    (output,) = llm.generate([[10, 11]], SamplingParams(0, 4, decoding_strategy=NoWants))
    line = inspect.getsourcelines(NoWants.denoise)[1] + 1
    assert f"NoWants is at fault, in test_mistakes.py, line {line}. KeyError: 2." in output.error
    assert "`wants` asks for" in output.error


def test_an_option_without_the_decorator_gets_a_warning(llm):
    class Bare(BlockDiffusion):
        bound: float = option(0.1, "")

    with pytest.warns(DiffulexWarning, match="Bare needs @dataclass.* bound is no option"):
        llm.generate([[10]], SamplingParams(0, 1, decoding_strategy=Bare))


@pytest.mark.parametrize(
    ("prompts", "message"), [([{"role": "user", "content": "a"}], "go to `chat`"), (["a", None], "a list of its own")]
)
def test_prompts_in_the_wrong_shape(llm, prompts, message):
    with pytest.raises(UsageError, match=message):
        llm.generate(prompts, SamplingParams())


def test_torchs_own_dtype_and_device_are_taken():
    with Diffulex(checkpoint("sdar"), dtype=torch.bfloat16, device=torch.device("cpu")) as llm:
        assert (llm.config.options.dtype, llm.config.options.device) == ("bfloat16", "cpu")


def test_the_lm_eval_model_takes_an_engine():
    with pytest.raises(UsageError, match=r"DiffulexLM\(Diffulex\('demo'\)\)"):
        DiffulexLM("demo")


@pytest.mark.slow
def test_a_task_of_ones_own_without_its_folder_or_its_data(bench):
    bench.write("tasks/mine.yaml", "task: mine\ntest_split: test\ndoc_to_text: q\ndoc_to_target: a\n")
    assert "eval.include_path" in bench.error("eval.dataset_name=mine")
    assert "has no dataset_path" in bench.error("eval.dataset_name=mine", "eval.include_path=tasks")


def test_a_strategys_file_given_as_a_group(bench):
    assert "engine.decoding_strategy=mine.py:Mine" in bench.error("strategy=mine.py:Mine")


@pytest.mark.slow
def test_a_sweep_gives_each_method_its_own_aup(bench):
    bench("-m", "strategy=block,multi_bd", "eval.dataset_limit=1", "eval.max_tokens=4")
    assert all(f"at strategy={name} " in bench.out for name in ("block", "multi_bd")) and bench.out.count("AUP") == 2


@pytest.mark.slow
def test_tasks_share_no_curve_and_so_mix_nothing(bench):
    for name in "ab":
        bench.write(f"{name}.jsonl", '{"question": "Q?", "answer": "#### 7"}')
    bench("-m", "eval.dataset_data_files=a.jsonl,b.jsonl", "eval.max_tokens=4")
    assert bench.out.count("AUP") == 2 and "mixes" not in bench.out
