"""What an approximation costs, step by step."""

import dataclasses

import pytest
import torch

from diffulex import SamplingParams
from support import MASK, answer
from support.stock import run_stock, stock

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

PROMPT = [17, 250, 3, 99, 141, 58, 188, 7, 31]
APPROXIMATE = {
    "fast_dllm_v1": {"block_size": 6, "cache": "dual", "accept_threshold": 1},
    "dkv_cache": {"block_size": 6, "steps_per_block": 6},
    "dllm_cache": {"prompt_refresh_every": 5, "refresh_every": 3},
    "sparse_dllm": {"block_size": 6},
    "d2_cache": {"mask_rows": 3},
}


def params(strategy, options, **more):
    return SamplingParams(0, 12, ignore_eos=True, decoding_strategy=strategy, decoding_options=options, **more)


@pytest.mark.parametrize("strategy", APPROXIMATE)
def test_the_divergence_is_from_transformers_forward_on_the_same_tokens(shared, strategy):
    llm, seen = shared("dream"), []

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Noting(type(llm.config.strategy(strategy))):
        def plan(self, seq, state):
            plan = super().plan(seq, state)
            return dataclasses.replace(plan, wants=dataclasses.replace(plan.wants, top_k=seq.model.num_tokens - 1))

        def apply(self, seq, state, prediction):
            seen.append((seq.tokens[:], prediction.top_k))
            super().apply(seq, state, prediction)

    [output] = llm.generate([PROMPT], params(Noting, APPROXIMATE[strategy], compare_exact=True))
    [plain] = llm.generate([PROMPT], params(strategy, APPROXIMATE[strategy]))
    assert (answer(output), output.positions_computed) == (answer(plain), plain.positions_computed)
    assert [each.step for each in output.divergences] == list(range(1, output.steps + 1)) and plain.divergences is None
    assert output.divergences[0][1:] == (0, 1) and max(each.kl for each in output.divergences) > 0.01
    for (tokens, listed), found in zip(seen, output.divergences, strict=True):
        exact = run_stock(stock("dream"), tokens, None).logits[0].index_fill(1, torch.tensor([MASK]), -1e9).softmax(1)
        kl = agreed = 0
        for position, pairs in listed.items():
            ids, q = map(torch.tensor, zip(*pairs, strict=True))
            p = exact[position - 1, ids]
            kl, agreed = kl + float((p * ((p + 1e-12) / (q + 1e-12)).log()).sum()), agreed + int(p.argmax() == 0)
        assert found[1:] == pytest.approx((kl / len(listed), agreed / len(listed)), abs=2e-3)


@pytest.mark.parametrize(
    ("model", "strategy", "options", "is_exact"),
    [
        ("sdar", "block", {"block_size": 4}, True),
        ("dream", "d2f", {"block_size": 4}, True),
        ("llada", "semi_ar", {"block_size": 4, "cfg_scale": 1}, True),
        ("llada", "dpad", {"block_size": 4, "suffix_window": 4, "suffix_sigma": 2, "accept_threshold": 1}, False),
        ("llada", "fast_dllm_v1", {"block_size": 4, "cache": "prefix", "rule": "credit", "accept_threshold": 1}, False),
        ("fast-dllm-v2", "fast_dllm_v2", {"block_size": 8, "sub_block_size": 4, "use_block_cache": True}, False),
    ],
)
def test_only_a_forward_that_reuses_stale_keys_diverges_and_no_token_changes(
    shared, model, strategy, options, is_exact
):
    its = dataclasses.replace(params(strategy, options), temperature=0.5, seed=0)
    measured, plain = shared(model).generate([PROMPT] * 2, [dataclasses.replace(its, compare_exact=True), its])
    assert answer(measured) == answer(plain) and len(measured.divergences) == plain.steps
    assert ({each[1:] for each in measured.divergences} == {(0, 1)}) == is_exact
