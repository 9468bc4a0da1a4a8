"""The mechanism, and each device's candidates. Times are the device's own unless a test says otherwise."""

import dataclasses
import json

import pytest
import torch
from torch.nn import functional as F

from diffulex.contract.errors import DiffulexWarning
from diffulex.engine.run.graphs import BUCKETS
from diffulex.kernels import AttentionShape, Experts, Format, Linear, Matrix, Pool, contests
from diffulex.kernels.choosing import Chosen, Contest, Judge, KernelError, Trial, choose, disagreement, hold
from diffulex.kernels.contests import Contests, Routed
from diffulex.kernels.ops import UNRECORDED_ROWS
from diffulex.kernels.selfcheck import random_batch
from diffulex.kernels.torch import TorchOps, _rounded, plain_product, shipped

CPU, HALF = torch.device("cpu"), torch.bfloat16


def doubling(rows, **candidates):
    def trial(count):
        x = torch.arange(1.0, 4 * count + 1).view(count, 4)
        return Trial(lambda candidate: [lambda: candidate(x)], 2 * x, 1e-4)

    return Contest("doubling", rows, candidates, trial, Chosen())


def matrix(format, outputs=32, inputs=128, experts=None, device=CPU):
    made = Matrix(outputs, inputs, format, experts=experts)
    weights = torch.randn(*filter(None, [experts]), outputs, inputs, generator=torch.Generator().manual_seed(0))
    made.load_state_dict(format.encode(weights * inputs**-0.5))
    return made.to(device)


def failures(contest, rows=5):
    """Of the candidates at this contest's range, on so few rows that the interpreter is quick."""
    trial = contest.trial(rows)
    return {name: why for name, each in contest.candidates.items() if (why := disagreement(trial, each))}


def test_a_candidate_that_raises_or_is_wrong_anywhere_is_passed_over_and_reported(tmp_path):
    contest = doubling(
        32,
        raises=lambda x: x.view(3),
        off_in_one_place=lambda x: (2 * x).index_put_((torch.tensor(0), torch.tensor(0)), torch.tensor(2.1)),
        nan=lambda x: x * torch.nan,
        needs_rows=lambda x: x * (1 + (len(x) > 1)),
        right=lambda x: x + x,
    )
    outcomes = hold([contest], Judge(threads=3), tmp_path / "cache.json")
    with pytest.warns(DiffulexWarning, match="raises for doubling, 32 rows .RuntimeError.* nan for .*disagrees"):
        [choice] = choose([contest], [outcomes]).values()
    assert choice.startswith("right; ") and choice.count("passed over") == 4
    assert contest.chosen.at(7) is contest.candidates["right"]


def test_that_all_fail_is_an_error_and_is_not_kept(tmp_path):
    with pytest.raises(KernelError, match="Every kernel for doubling"):
        hold([doubling(32, one=abs, other=abs)], Judge(), tmp_path / "cache.json")
    assert not (tmp_path / "cache.json").exists()


def test_outcomes_are_kept_until_the_candidates_change_or_the_file_is_damaged(tmp_path, capsys):
    contest, cache = doubling(32, add=lambda x: x + x, mul=lambda x: 2 * x), tmp_path / "new" / "cache.json"
    first = hold([contest], Judge(), cache)
    assert "Choosing kernels" in capsys.readouterr().err
    assert hold([dataclasses.replace(contest, trial=None)], Judge(), cache) == first == json.loads(cache.read_text())
    assert not capsys.readouterr().err
    wider = doubling(32, **contest.candidates, div=lambda x: x / 0.5)
    assert list(hold([wider], Judge(), cache)[contest.name]) == ["add", "mul", "div"]
    cache.write_text(cache.read_text()[:20])
    assert hold([contest], Judge(), cache) == json.loads(cache.read_text())
    with pytest.warns(DiffulexWarning, match="timed again at the next start"):
        assert hold([contest], Judge(), cache / "below a file")


def test_each_range_keeps_its_best_and_ranks_go_by_the_worst_of_them():
    few = doubling(32, default="default", other="other", third="third")
    ranges = [dataclasses.replace(few, rows=rows) for rows in (32, 128, 512)]

    def outcomes(*times):
        return {
            each.name: dict(zip(each.candidates, its, strict=True)) for each, its in zip(ranges, times, strict=True)
        }

    one, other = outcomes((1, 0.99, 2), (2, 1, 3), (3, 1, 2)), outcomes((1, 0.99, 2), (2, 1, 3), (3, "no", 2))
    choose(ranges, [one])
    assert [few.chosen.at(rows) for rows in (1, 64, 65, 256, 257, 9999)] == ["default"] * 2 + ["other"] * 4
    assert choose(ranges, [one, other], quiet=True) == choose(ranges, [other, one], quiet=True)
    assert [few.chosen.at(rows) for rows in (256, 257)] == ["other", "third"]


@pytest.mark.parametrize(
    ("format", "name"),
    [
        (Format("bfloat16"), "transposed"),
        (Format("int8"), "_weight_int8pack_mm"),
        (Format("int8", eight_bit_inputs=True), "_int_mm"),
        (Format("int4", 32, scale_dtype=HALF), "_weight_int4pack_mm"),
        (Format("int4", 64, zero_points=True), "_weight_int4pack_mm"),
    ],
    ids=str,
)
def test_pytorchs_products_agree_with_their_twin(format, name):
    few, *_ = Contests(TorchOps(), CPU, HALF).products(Linear(matrix(format), torch.zeros(32, dtype=HALF)))
    assert list(few.candidates) == ["linear", name] and not failures(few) and not failures(few, 32)


def test_scaled_mm_agrees_with_its_twin(device):
    weight = matrix(Format("fp8", eight_bit_inputs=True), device=device)
    x = torch.randn(5, 128, generator=torch.Generator().manual_seed(0)).to(device, HALF)
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("The card has no FP8.")
    got = shipped.products(weight, 32, HALF, _rounded, has_fp8=True)["scaled_mm"](weight, x, None)
    torch.testing.assert_close(got, plain_product(weight, x, None), atol=0.04, rtol=0.04)


@pytest.mark.parametrize("format", [Format("bfloat16"), Format("int8", eight_bit_inputs=True)], ids=str)
def test_a_gpus_products_agree_with_their_twin(format, triton_ops, device):
    triton_ops.pack(layer := Linear(matrix(format, inputs=256, device=device)))
    few, more, *_ = Contests(triton_ops, device, HALF).products(layer)
    assert len(few.candidates) == 4 and not failures(few) and not failures(more)


@pytest.mark.slow
def test_a_gpus_experts_agree_with_their_twin(triton_ops, device):
    stacks, shared = (
        [matrix(Format.of(HALF), *size, count, device) for size in [(32, 64), (64, 16)]] for count in (3, None)
    )
    layer = Routed(Experts(*stacks, "silu"), 2, tuple(shared))
    few, *_ = Contests(triton_ops, device, HALF).experts([layer])
    assert len(few.candidates) >= 3 and not failures(few)


@pytest.mark.slow
def test_a_gpus_attention_agrees_with_its_twin_and_the_winner_runs(triton_ops, device, monkeypatch):
    monkeypatch.setattr(contests, "_CONTEXT", 130)
    shapes = [AttentionShape(heads=2, kv_heads=1, head_dim=64, scale=0.125)]
    few, *_, most = every = list(Contests(triton_ops, device, torch.float16).attention(shapes, 32, "auto"))
    assert len(few.candidates) == 3 and not failures(few)
    choose(every, [{most.name: {"our tile": 2, "varlen_attn": 1}}])
    pool = Pool(shapes, 0, 8192, torch.float16, device)
    batches = (random_batch([(0, rows)], 8192, torch.Generator())[0] for rows in (BUCKETS[-1], UNRECORDED_ROWS + 1))
    kinds = [type(triton_ops.attention(batch.to(device), pool)).__name__ for batch in batches]
    assert kinds == ["TritonAttention", "VarlenAttention"]


@pytest.mark.parametrize("is_uniform", [True, False])
def test_variable_length_attention_takes_only_requests_whose_rows_see_alike(
    is_uniform, triton_ops, device, monkeypatch
):
    """It has no kernel for a CPU, where PyTorch's dense attention follows its documented arguments in its place."""
    from diffulex.kernels.gpu import varlen

    def dense(q, k, v, rows, keys, most_rows, most_keys, scale):
        assert is_uniform and (most_rows, most_keys) == (rows.diff().max(), keys.diff().max())
        parts = (
            each.transpose(0, 1).split(ends.diff().tolist(), 1) for each, ends in [(q, rows), (k, keys), (v, keys)]
        )
        return torch.cat(
            [F.scaled_dot_product_attention(*its, scale=scale) for its in zip(*parts, strict=True)], 1
        ).transpose(0, 1)

    if device.type == "cpu":
        monkeypatch.setattr(varlen.varlen, "varlen_attn", dense)
    generator, shape = torch.Generator().manual_seed(0), AttentionShape(heads=4, kv_heads=2, head_dim=64, scale=0.1)
    batch, pages = random_batch([(3, 9), (0, 20)], 8, generator)
    if is_uniform:
        batch.see = torch.tensor([9] * 6 + [20] * 20)
    batch, pool = batch.to(device), Pool([shape], pages, 8, torch.float16, device)
    pool.layers[0].copy_(torch.randn(pool.layers[0].shape, generator=generator))
    queries = torch.randn(26, 4, 64, generator=generator).to(device, torch.float16)
    both = varlen.VarlenAttention(batch, pool, triton_ops.card), TorchOps().attention(batch, pool)
    torch.testing.assert_close(*(each.read(0, queries, wanted_only=True) for each in both), atol=5e-3, rtol=5e-3)
