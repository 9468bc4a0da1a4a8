from functools import partial

import pytest

from diffulex.cli import main
from diffulex.doctor import _outcome, checks, examine
from support.crash import crash


def test_an_unknown_check_is_refused(capsys):
    assert main(["doctor", "--only", "tea"]) == 2
    assert "the bundled model's answers" in capsys.readouterr().err


def test_a_dtype_beyond_its_tolerance_fails():
    verdict, detail = _outcome(partial(checks._close_to_float32, 1e-6, dtype="bfloat16"), "cpu")
    assert verdict == "FAILED" and "The logits differ by" in detail


@pytest.mark.slow
def test_it_goes_on_after_a_failure_and_after_a_crash():
    findings = examine({"raises": int, "dies": crash, "passes": str.upper}, "cpu")
    assert [(each.verdict, each.detail[:10]) for each in findings] == [
        ("FAILED", "ValueError"),
        ("FAILED", "Its proces"),
        ("ok", "CPU"),
    ]
