import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from diffulex.kernels import Experts, Linear
from diffulex.kernels.linear import packed, product
from diffulex.kernels.torch import TorchOps

CAN_PACK = packed(torch.zeros(512, 512)).is_mkldnn


@pytest.fixture(params=["packed", "portable"])
def packs(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    elif not CAN_PACK:
        pytest.skip("This machine has no packed products.")
    torch.manual_seed(0)
    return request.param == "packed"


@pytest.mark.parametrize("bias", [False, True])
def test_packing_keeps_a_linear_layer(packs, bias):
    layer = Linear(300, 501, bias)
    weight, *offsets = (parameter.normal_(std=0.05) for parameter in layer.parameters())
    TorchOps().pack(nn.Sequential(layer))
    assert layer.weight.is_mkldnn == packs
    assert torch.equal(layer.weight.to_dense(), weight)
    for rows in (0, 1, 4, 33, 768, 769):
        x = torch.randn(rows, 600)[:, ::2]
        torch.testing.assert_close(layer(x), F.linear(x, weight, *offsets))


def test_packing_keeps_experts_and_frees_their_stacks(packs):
    ops, experts, x = TorchOps(), Experts(3, 512, 256, "silu"), torch.randn(7, 512)
    for parameter in experts.parameters():
        parameter.normal_(std=0.04)
    weights, chosen = torch.rand(7, 3).topk(2)
    before = ops.experts(x, experts, chosen, weights)
    ops.pack(experts)
    assert len(list(experts.parameters())) == (0 if packs else 2)
    torch.testing.assert_close(ops.experts(x, experts, chosen, weights), before)


def test_small_and_half_precision_weights_stay_plain():
    assert not packed(torch.zeros(64, 64)).is_mkldnn
    assert not packed(torch.zeros(512, 512, dtype=torch.bfloat16)).is_mkldnn


@pytest.mark.skipif(not CAN_PACK, reason="This machine has no packed products.")
def test_row_counts_do_not_pile_up_compiled_code():
    weight, process = packed(torch.zeros(384, 384)), psutil.Process()
    before = process.memory_info().rss
    for rows in range(1, 400):
        product(torch.zeros(rows, 384), weight)
    assert process.memory_info().rss - before < 100e6
