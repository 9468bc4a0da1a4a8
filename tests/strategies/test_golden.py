"""Every strategy gives its authors' tokens, in their order."""

import pytest

from support import DECODE_FILES, assert_golden, case_params, decode_file, load_for, run_golden, run_preempted

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")


def test_all_cases_are_here():
    assert sum(len(decode_file(name)["cases"]) for name in DECODE_FILES) == 491


@pytest.mark.parametrize("name", DECODE_FILES)
def test_alone_and_in_one_batch(name):
    file = decode_file(name)
    llm = load_for(file)
    alone = [run_golden(llm, [case])[0] for case in file["cases"]]
    assert [output.nfe for output in run_golden(llm, file["cases"])] == [output.nfe for output in alone]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [None, "torch"], ids=["default", "torch"])
@pytest.mark.parametrize("name", DECODE_FILES)
def test_with_split_spans_and_a_tight_pool(name, kernels):
    file = decode_file(name)
    llm = load_for(file, page_size=3, num_pages=96, max_num_batched_tokens=70, pre_merge_lora=True, kernels=kernels)
    run_golden(llm, file["cases"])
    assert llm.stats().pages_in_use == 0


@pytest.mark.parametrize("name", DECODE_FILES)
@pytest.mark.slow
def test_with_speculation(name):
    file = decode_file(name)
    llm = load_for(file, page_size=5, speculative_steps=3)
    assert all(output.nfe <= output.steps for output in run_golden(llm, file["cases"]))
    assert llm.stats().pages_in_use == 0


@pytest.mark.parametrize("checkpoint", ["llada", "dream"])
@pytest.mark.slow
def test_all_strategies_of_a_model_in_one_batch_and_preempted_at_every_step(checkpoint):
    files = [file for file in map(decode_file, DECODE_FILES) if file["checkpoint"] == checkpoint]
    for adapter in {file["adapter"] for file in files}:
        alike = [file for file in files if file["adapter"] == adapter]
        llm, cases = load_for(alike[0], num_pages=4096, page_size=7), [case for file in alike for case in file["cases"]]
        each = [case_params(case, decoding_strategy=file["strategy"]) for file in alike for case in file["cases"]]
        for output, case in zip(run_preempted(llm, [case["prompt_ids"] for case in cases], each), cases, strict=True):
            assert_golden(output, case)
