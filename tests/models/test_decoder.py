from types import SimpleNamespace

import pytest
import torch

from diffulex.kernels import select_ops
from diffulex.loading import build_model
from diffulex.loading.weights import Weights
from diffulex.models.decoder import Decoder
from diffulex.models.shard import Shard
from support.gemma_oracle import build_gemma
from support.models import CHECKPOINTS, inspect, load_golden, logits_of, one_request, some_ids


class Noise:
    names = ()

    def copy(self, name, shape, index, out):
        out.normal_(std=0.1)


@pytest.mark.parametrize("name", ["sdar", "llada2", "dream+dream-d2f"])
@pytest.mark.parametrize("rows", [[], [7, 0, 7, 23]])
def test_only_the_wanted_rows_come_back_in_their_order(name, rows):
    model, ids = load_golden(name), some_ids()
    wanted = logits_of(model, ids, wanted=torch.tensor(rows, dtype=torch.long))
    torch.testing.assert_close(wanted, logits_of(model, ids)[rows], atol=5e-4, rtol=0)


def test_soft_rows_replace_their_embedding():
    model, ids, others = load_golden("llada2"), some_ids(), some_ids(seed=1)
    is_soft = torch.arange(24) % 3 == 0
    soft = model.expected_embedding(torch.eye(320)[others])
    assert torch.equal(soft, model.embed(others))
    expected = logits_of(model, torch.where(is_soft, others, ids))
    torch.testing.assert_close(logits_of(model, ids, soft=soft, is_soft=is_soft), expected)


def test_hooks_see_and_steer_the_layers():
    model, ids, seen = load_golden("llada"), some_ids(), []
    plain = logits_of(model, ids)
    for layer in model.layers:
        layer.register_forward_hook(lambda module, inputs, output: seen.append(output[0] + output[1]))
    model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 0)
    assert not torch.allclose(logits_of(model, ids), plain, atol=0.1)
    assert [stream.shape for stream in seen] == [(24, 64)] * 3


def test_a_tied_head_shares_the_embedding():
    model = load_golden("a2d-qwen3")
    assert model.head.weight is model.embedding.weight


def test_weights_can_be_made_up():
    folder = CHECKPOINTS / "sdar-moe"
    architecture, ids = inspect(folder).architecture, some_ids()
    settings = {"ops": select_ops("cpu", "torch"), "device": "cpu", "dtype": torch.float32}
    assert logits_of(build_model(architecture, Noise(), **settings), ids).std() > 0


@pytest.mark.parametrize("name", ["sdar", "sdar-moe", "llada2", "gemma"])
def test_a_forward_reads_no_values_on_the_host(name, tmp_path):
    """CUDA graphs need that. Meta tensors have no values, so any read raises. The ops have their own tests."""
    if name == "gemma":
        build_gemma(tmp_path)
    ops = SimpleNamespace(
        fuses=False,
        norm=lambda x, weight, eps: x,
        add_norm=lambda x, residual, weight, eps: (x + residual, x + residual),
        act_mul=lambda gate_up, activation: gate_up.chunk(2, -1)[0],
        product_in_float32=lambda x, matrix: x.new_empty(len(x), matrix.outputs),
        route=lambda logits, routing, bias=None, gains=None: logits.topk(2)[::-1],
        experts=lambda x, experts, chosen, weights, shared: x,
        rotation=lambda positions, frequencies, scale: None,
    )
    weights = Weights(Noise(), torch.device("meta"), torch.float32, Shard())
    model = Decoder(inspect(tmp_path if name == "gemma" else CHECKPOINTS / name).architecture, weights, ops)
    batch = one_request(some_ids(), soft=torch.zeros(24, 64), is_soft=torch.arange(24) > 9, wanted=torch.arange(5))
    vars(batch).update({key: value.to("meta") for key, value in vars(batch).items() if torch.is_tensor(value)})

    def read(layer, queries, wanted_only=False):
        shape = model.attention_shapes[layer]
        return queries[: 5 if wanted_only else None, : shape.heads * shape.head_dim]

    attention = SimpleNamespace(write=lambda layer, qkv, rotation, norms: qkv, read=read)
    assert model.logits(model(batch, attention)).shape == (5, 320)
