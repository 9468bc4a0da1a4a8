"""`Forward.adapter`, held to engines with and without the adapter."""

import dataclasses

import pytest

from diffulex import Forward, SamplingParams, Wants
from support import adapter, load
from support.plans import TEXT, Script, run

ON = Forward(0, 24, range(1, 25), range(20, 24), final=24, wants=Wants(entropy=True))
OFF = dataclasses.replace(ON, adapter=False)


def close(values):
    return pytest.approx(values, abs=1e-4)


@pytest.fixture(scope="module")
def expected():
    engines = {True: load("dream", lora_path=adapter("dream-d2f")), False: load("dream")}
    found = {on: run(llm, ON)[0][0] for on, llm in engines.items()}
    assert found[True] != pytest.approx(found[False], abs=1e-2)
    assert run(engines[False], OFF)[0][0] == close(found[False])
    return found


def test_a_forward_without_the_adapter_shares_no_page_with_one_that_has_it(expected):
    llm = load("dream", lora_path=adapter("dream-d2f"), page_size=4)
    for forward in (ON, OFF, ON, OFF):
        assert run(llm, forward)[0][0] == close(expected[forward.adapter])
    assert llm.stats().cached_tokens == 48


@pytest.mark.parametrize("on", [True, False])
def test_a_branch_chooses_for_itself(expected, on):
    branch = dataclasses.replace(ON, final=0, adapter=not on)
    forward = dataclasses.replace(ON, adapter=on, branches=[branch])
    own, other = run(load("dream", lora_path=adapter("dream-d2f")), forward)[0]
    assert (own, other) == (close(expected[on]), close(expected[not on]))


def test_a_merged_adapter_cannot_be_switched_off():
    llm = load("dream", lora_path=adapter("dream-d2f"), pre_merge_lora=True)
    [output] = llm.generate([TEXT], SamplingParams(0, 4, decoding_strategy=Script, decoding_options={"plans": [OFF]}))
    assert output.finish_reason == "error" and "pre_merge_lora" in output.error
