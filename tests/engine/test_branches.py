"""Branches, scattered rows, position ids, a hidden key and holes, held to plain forwards."""

import pytest
import torch

from diffulex import Forward, SamplingParams, UsageError, Wants
from support import checkpoint, decode_file, load, load_for, run_golden
from support.plans import TEXT, run

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

ENTROPY = Wants(entropy=True)


@pytest.fixture(scope="module", params=[None, "torch"], ids=["default", "torch"])
def llm(request):
    return load("sdar", page_size=5, kernels=request.param)


def test_a_branch_equals_a_forward_after_its_parent_and_stays_private_unless_kept(llm):
    whole = Forward(0, 24, 24, [3], wants=ENTROPY)
    first = Forward(7, 12, 24, [8, 11], tokens=[1, 2, 3, 4, 5], wants=ENTROPY)
    second = Forward(11, 26, 26, [25], tokens=range(15), wants=ENTROPY)
    probe = Forward(2, 3, 24, [2], wants=ENTROPY)
    together = Forward(0, 24, 24, [3], wants=ENTROPY, branches=[first, second])
    (own, *branches), [after] = run(llm, together, probe)
    alone = [run(llm, whole, branch, probe) for branch in (first, second)]
    assert [own, after] == [pytest.approx(each[0], abs=1e-4) for each in run(llm, whole, probe)]
    for index, (_, [expected], [kept]) in enumerate(alone):
        assert branches[index] == pytest.approx(expected, abs=1e-4)
        assert run(llm, together, probe, keep=index)[1][0] == pytest.approx(kept, abs=1e-4)
        assert kept != pytest.approx(after, abs=1e-4)


def test_position_ids_and_a_hidden_key_against_transformers(llm):
    from transformers import Qwen3ForCausalLM

    turned_as, hide = [*range(12), *range(40, 52)], {5: 2, 20: 20, 23: 0}
    [[got]] = run(llm, Forward(0, 24, 24, range(24), wants=ENTROPY, position_ids=turned_as, hide=hide))
    visible = torch.ones(24, 24, dtype=torch.bool)
    visible[list(hide), list(hide.values())] = False
    inputs = {"position_ids": torch.tensor([turned_as]), "attention_mask": visible[None, None]}
    logits = Qwen3ForCausalLM.from_pretrained(checkpoint("sdar"))(torch.tensor([TEXT]), **inputs).logits[0, :, :319]
    assert got == pytest.approx(torch.special.entr(logits.softmax(-1)).sum(-1).tolist(), abs=1e-3)


def test_a_request_whose_branches_can_never_fit_is_refused_at_once():
    llm = load("llada", decoding_strategy="semi_ar", page_size=4, num_pages=7)
    assert llm.generate([TEXT[:8]], SamplingParams(0, 8))[0].error is None
    with pytest.raises(UsageError, match="with their branches, need 8 K/V pages, and the pool has 7"):
        llm.generate([TEXT[:8]], SamplingParams(0, 8, decoding_options={"cfg_scale": 1}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lopa.dream.full", "wino.llada", "dkv_cache.llada", "semi_ar.llada.cfg"])
def test_the_triton_kernels_give_the_golden_tokens(name):
    pytest.importorskip("triton")
    file, device = decode_file(name), "cuda" if torch.cuda.is_available() else "cpu"
    shortest = min(file["cases"], key=lambda case: case["forwards"])
    run_golden(load_for(file, kernels="triton", device=device), [shortest])


@pytest.mark.parametrize("model", ["llada", "dream"])
@pytest.mark.parametrize("strategy", ["semi_ar", "timestep", "fast_dllm_v1", "wino", "dkv_cache", "adablock"])
def test_holes_are_filled_in_order_wherever_they_are(shared, model, strategy):
    prompt, llm = [None, *TEXT[:3], None, None, *TEXT, None], shared(model)
    [output] = llm.generate([prompt], SamplingParams(0, 1, trace=True, decoding_strategy=strategy))
    assert (output.finish_reason, len(output.token_ids), output.prompt_tokens) == ("length", 4, 27)
    written = {write.offset: write.token for write in output.trace}
    assert [written[hole] for hole in range(4)] == output.token_ids


@pytest.mark.parametrize("model", ["llada", "dream"])
def test_a_suffix_and_gaps_in_text_are_holes(shared, model):
    llm = shared(model)
    before, after = (llm.tokenizer.encode(text, add_special_tokens=False) for text in ("The shop sold", " hats."))
    prompts = [[*before, *[None] * 6, *after], ["The shop sold", *[None] * 6, " hats."], "The shop sold", before]
    each = [SamplingParams(0, 6, suffix=suffix) for suffix in (None, None, " hats.", " and then it shut!")]
    ids, text, suffixed, other = (output.token_ids for output in llm.generate(prompts, each))
    assert ids == text == suffixed != other and len(ids) == 6


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([1, None], {"decoding_strategy": "d2f"}, "d2f can't see what follows a gap.* fast_dllm_v1, semi_ar, timestep"),
        ("hi", {"decoding_strategy": "dpad", "suffix": "!"}, "dpad can't see what follows"),
        ([1, None], {"suffix": "!"}, "takes no suffix"),
        ("hi", {"suffix": "!", "max_tokens": 10**12}, "too long: with its gaps"),
        ([None, 999], {}, "holds 999"),
    ],
)
def test_gaps_that_are_refused(shared, prompt, settings, message):
    with pytest.raises(UsageError, match=message):
        shared("llada").generate([prompt], SamplingParams(**settings))
