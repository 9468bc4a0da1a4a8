"""All sets of ops against their definitions, written out plainly in float64."""

import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from diffulex.contract.errors import UsageError
from diffulex.kernels import AttentionShape, Experts, HeadNorms, Pool, select_ops
from diffulex.kernels import torch as torch_ops
from diffulex.kernels.selfcheck import random_batch
from diffulex.kernels.torch import plan as torch_plan
from support.models import matrix_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")  # NumPy meeting NaN


def close(got, expected):
    torch.testing.assert_close(got.cpu().double(), expected.double(), atol=2e-5, rtol=2e-5)


def rms(x, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def slots_of(batch, request, count):
    keys = torch.arange(count)
    return batch.page_table[request, keys // batch.page_size] * batch.page_size + keys % batch.page_size


def dense_attention(batch, shape, queries, stored):
    out = []
    for row, query in enumerate(queries.double()):
        slots = slots_of(batch, int((batch.starts <= row).sum()) - 1, int(batch.see[row]))
        first = max(0, int(batch.anchors[row]) - shape.window + 1) if shape.window else 0
        blind = -1 if batch.blind is None else int(batch.blind[row])
        slots = slots[[key for key in range(first, len(slots)) if key != blind]]
        keys, values = stored[:, :, slots].double().repeat_interleave(shape.heads // shape.kv_heads, 1)
        out.append(
            torch.einsum("hk,hkd->hd", (torch.einsum("hd,hkd->hk", query, keys) * shape.scale).softmax(1), values)
        )
    return torch.stack(out).flatten(1)


def check_attention(ops, device, shape, batch, pages):
    """Only the slots that some row may read hold numbers."""
    stored = torch.full((2, shape.kv_heads, (pages + 1) * batch.page_size, shape.head_dim), torch.nan)
    for request, see in enumerate(batch.see.split(batch.starts.diff().tolist())):
        slots = slots_of(batch, request, int(see.max()))
        stored[:, :, slots] = torch.randn(2, shape.kv_heads, len(slots), shape.head_dim)
    queries = torch.randn(len(batch.ids), shape.heads, shape.head_dim)
    pool = Pool([shape], pages, batch.page_size, torch.float32, device)
    pool.layers[0].copy_(stored)
    attention, expected = ops.attention(batch.to(device), pool), dense_attention(batch, shape, queries, stored)
    close(attention.read(0, queries.to(device)), expected)
    close(attention.read(0, queries.to(device), wanted_only=True), expected[batch.wanted])


@pytest.mark.parametrize("seed", range(40))
def test_torch_attention_on_random_batches(seed, monkeypatch):
    rng = random.Random(seed)
    # Small limits, so that small batches take every path.
    monkeypatch.setattr(torch_plan, "_PIECE_ROWS", rng.choice([5, 256]))
    monkeypatch.setattr(torch_plan, "_SMALL_KEYS", rng.choice([0, 300, 2**15]))
    monkeypatch.setattr(torch_plan, "_PIECES_PER_CALL", rng.choice([2, 32]))
    check_random_attention(select_ops("cpu", "torch"), rng, longest=40)


@pytest.mark.parametrize("seed", range(20))
def test_c_attention_on_random_batches(c_ops, seed):
    check_random_attention(c_ops, random.Random(seed), longest=300)


def check_random_attention(ops, rng, longest):
    torch.manual_seed(rng.randrange(999))
    starts = [rng.choice([0, rng.randrange(longest)]) for _ in range(rng.choice([1, 3, 9]))]
    spans = [(start, start + rng.choice([1, 3, 4, 13])) for start in starts]
    batch, pages = random_batch(spans, rng.choice([1, 4, 64]), torch.default_generator)
    batch.wanted = torch.randint(len(batch.ids), (rng.choice([0, 1, 20]),))
    heads, kv_heads = rng.choice([(2, 2), (7, 1), (6, 2)])
    shape = AttentionShape(heads=heads, kv_heads=kv_heads, head_dim=8, scale=0.3, window=rng.choice([None, 1, 6]))
    check_attention(ops, torch.device("cpu"), shape, batch, pages)


@pytest.mark.parametrize("block", [4, 32])
def test_block_causal_attention_after_prefixes(ops, device, block):
    batch, pages = random_batch([(n * block, (n + 2) * block) for n in (0, 1, 3)], 16, torch.manual_seed(0))
    batch.see = (batch.positions // block + 1) * block
    check_attention(ops, device, AttentionShape(heads=4, kv_heads=2, head_dim=16, scale=0.25), batch, pages)


def test_a_hidden_key_and_pages_of_one_slot(ops, device):
    batch, pages = random_batch([(0, 20), (110, 117), (5, 6)], 1, torch.manual_seed(0))
    batch.blind = torch.randint(-1, 200, batch.see.shape).remainder(batch.see + 1).where(batch.see > 1, -1)
    check_attention(ops, device, AttentionShape(heads=4, kv_heads=2, head_dim=16, scale=0.25), batch, pages)


def test_rows_see_past_their_span_from_a_shared_anchor(ops, device):
    batch, pages = random_batch([(30, 60)], 8, torch.manual_seed(0))
    rows = {name: getattr(batch, name)[:8] for name in ("ids", "positions", "slots")}
    bounds = {"see": torch.full((8,), 60), "anchors": torch.full((8,), 30), "starts": torch.tensor([0, 8])}
    batch = dataclasses.replace(batch, **rows, **bounds, wanted=torch.tensor([7, 0, 7]), max_keys=60)
    check_attention(ops, device, AttentionShape(heads=2, kv_heads=1, head_dim=16, scale=1.0, window=12), batch, pages)


@pytest.mark.slow
@pytest.mark.parametrize("span", [(0, 300), (250, 260)], ids=["whole", "split keys"])
def test_a_nan_request_leaves_its_neighbour_alone(ops, device, span):
    batch, pages = random_batch([span, (5, 9)], 8, torch.manual_seed(0))
    pool = Pool([AttentionShape(heads=1, kv_heads=1, head_dim=16, scale=0.25)], pages, 8, torch.float32, device)
    pool.layers[0].fill_(torch.nan)[:, :, slots_of(batch, 1, 9)] = 1.0
    out = ops.attention(batch.to(device), pool).read(0, torch.ones(len(batch.ids), 1, 16, device=device))
    assert out[:-4].isnan().all()
    close(out[-4:], torch.ones(4, 16))


@pytest.mark.parametrize("keys_as_values", [False, True])
@pytest.mark.parametrize("page_size", [2, 16], ids=["scattered", "in a run"])
def test_write_norms_rotates_and_stores(ops, device, keys_as_values, page_size):
    batch, pages = random_batch([(5, 11)], page_size, torch.manual_seed(0))
    pool = Pool([AttentionShape(heads=4, kv_heads=2, head_dim=16, scale=1)], pages, page_size, torch.float32, device)
    pool.layers[0].zero_()
    heads, gains = torch.randn(6, 6 if keys_as_values else 8, 16), torch.randn(2, 16)
    frequencies = torch.tensor([1.0, 0.1, 0.0])
    norms = HeadNorms(eps=1e-6, q_weight=gains[0].to(device), k_weight=gains[1].to(device), values=keys_as_values)
    moved = batch.to(device)
    rotation = ops.rotation(moved.positions, frequencies.to(device), 1.5)
    queries = ops.attention(moved, pool).write(0, heads.flatten(1).to(device, copy=True), rotation, norms)

    def rotated(x):
        turn = 1.5 * torch.exp(1j * batch.positions[:, None, None] * frequencies.double())
        pairs = torch.complex(x[..., :3], x[..., 3:6]) * turn
        return torch.cat([pairs.real, pairs.imag, x[..., 6:]], -1)

    heads, expected = heads.double(), torch.zeros(pool.layers[0].shape, dtype=torch.float64)
    values = rms(heads[:, 4:6]) if keys_as_values else heads[:, 6:]
    expected[:, :, batch.slots] = torch.stack([rotated(rms(heads[:, 4:6]) * gains[1]), values]).transpose(1, 2)
    close(queries, rotated(rms(heads[:, :4]) * gains[0]))
    close(pool.layers[0], expected)


def test_add_norm(ops, device):
    x, residual, weight = torch.randn(3, 24), torch.randn(3, 24), torch.randn(24)
    kept = residual.to(device, copy=True)
    normed, total = ops.add_norm(x.to(device, copy=True), kept, weight.to(device), 0.5)
    close(normed, rms((x + residual).double(), 0.5) * weight)
    close(total, x + residual)
    assert torch.equal(kept.cpu(), residual)


@pytest.mark.parametrize("ops", ["torch", "triton"], indirect=True)
def test_norm_statistics_do_not_overflow_float16(ops, device):
    close(ops.norm(torch.full((1, 16), 3e4, dtype=torch.float16, device=device), None, 1e-6), torch.ones(1, 16))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_experts(ops, device, activation, monkeypatch):
    monkeypatch.setattr(torch_ops, "_EXPERT_ELEMENTS", 200)
    torch.manual_seed(0)
    x, gate_up, down = torch.randn(11, 24), 0.3 * torch.randn(5, 16, 24), 0.3 * torch.randn(5, 24, 8)
    experts, gate_up, down = Experts(matrix_of(gate_up), matrix_of(down), activation), gate_up.double(), down.double()
    weights, chosen = torch.rand(11, 5).topk(2)
    gate, up = torch.einsum("tkoi,ti->tko", gate_up[chosen], x.double()).chunk(2, -1)
    inner = (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up
    ops.pack(experts.to(device))
    got = ops.experts(x.to(device), experts, chosen.to(device), weights.to(device))
    close(got, torch.einsum("tkoi,tki,tk->to", down[chosen], inner, weights.double()))


def test_the_device_chooses_the_ops(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("diffulex.kernels.selection._triton_ops", lambda *_: SimpleNamespace(name="triton"))
    asked = [("cpu", None, torch.float16), ("cuda",), ("cuda", "torch")]
    assert [select_ops(*args).name for args in asked] == ["torch", "triton", "torch"]


def test_triton_on_a_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton").knobs.runtime, "interpret", False)
    with pytest.raises(UsageError, match="TRITON_INTERPRET"):
        select_ops("cpu", "triton")
