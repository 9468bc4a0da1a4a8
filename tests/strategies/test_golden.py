"""Every strategy gives its authors' tokens, in their order."""

import pytest

from support import DECODE_FILES, decode_file, load_for, run_golden


def test_all_cases_are_here():
    assert sum(len(decode_file(name)["cases"]) for name in DECODE_FILES) == 187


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
    llm = load_for(file, page_size=3, num_pages=48, max_num_batched_tokens=70, pre_merge_lora=True, kernels=kernels)
    run_golden(llm, file["cases"])
    assert llm.stats().pages_in_use == 0
