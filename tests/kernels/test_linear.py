import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from diffulex.kernels import Experts, Linear
from diffulex.kernels.torch import TorchOps
from diffulex.kernels.torch.onednn import Blocked, packed, product
from support.models import matrix_of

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
    weight, offsets = 0.05 * torch.randn(501, 300), [torch.randn(501)] * bias
    layer = Linear(matrix_of(weight), *offsets)
    TorchOps().pack(nn.Sequential(layer))
    assert isinstance(layer.weight.layout, Blocked) == packs
    assert torch.equal(layer.weight.read(), weight)
    for rows in (0, 1, 4, 33, 768, 769):
        x = torch.randn(rows, 600)[:, ::2]
        torch.testing.assert_close(layer(x), F.linear(x, weight, *offsets))


def test_packing_keeps_experts_and_frees_their_stacks(packs):
    gate_up, down = matrix_of(0.04 * torch.randn(3, 512, 512)), matrix_of(0.04 * torch.randn(3, 512, 256))
    ops, experts, x = TorchOps(), Experts(gate_up, down, "silu"), torch.randn(7, 512)
    weights, chosen = torch.rand(7, 3).topk(2)
    before = ops.experts(x, experts, chosen, weights)
    ops.pack(experts)
    assert {parameter.is_mkldnn for parameter in experts.parameters()} == {packs}
    torch.testing.assert_close(ops.experts(x, experts, chosen, weights), before)


def test_small_and_half_precision_weights_stay_plain():
    assert not packed(torch.zeros(64, 64)).is_mkldnn
    assert not packed(torch.zeros(512, 512, dtype=torch.bfloat16)).is_mkldnn


@pytest.mark.slow
@pytest.mark.skipif(not CAN_PACK, reason="This machine has no packed products.")
def test_row_counts_do_not_pile_up_compiled_code():
    weight, process = packed(torch.zeros(384, 384)), psutil.Process()
    before = process.memory_info().rss
    for rows in range(1, 400):
        product(torch.zeros(rows, 384), weight)
    assert process.memory_info().rss - before < 100e6
