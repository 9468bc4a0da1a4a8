import pytest
import torch
from torch.nn import functional as F

from diffulex.kernels import Format, Linear, select_ops
from diffulex.kernels import matrix as matrices
from support.models import matrix_of

ERRORS = {
    Format("float32"): 0,
    Format("bfloat16"): 0.003,
    Format("float16"): 0.0004,
    Format("int8"): 0.008,
    Format("int8", 32, zero_points=True): 0.006,
    Format("fp8"): 0.03,
    Format("fp8", 64, scale_dtype=torch.bfloat16): 0.03,
    Format("int4", 32, scale_dtype=torch.float16): 0.11,
    Format("int4", 16, zero_points=True): 0.08,
    Format("fp4", 16): 0.1,
}
"""Each format, and the most that it may lose of Gaussian weights, as a share of their norm."""
formats = pytest.mark.parametrize("format", ERRORS, ids=lambda each: f"{each.kind}-{each.group}")


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(matrices, "_CHUNK", 4096)
    torch.manual_seed(0)


@formats
def test_a_format_loses_only_what_its_bits_must(format):
    weight = torch.randn(75, 128) * torch.logspace(-2, 2, 75)[:, None]
    weight[3] = 0
    matrix = matrix_of(weight, format)
    assert (matrix.read() - weight).norm() <= ERRORS[format] * weight.norm()
    assert not matrix.read(slice(3, 4)).any()
    assert sum(plane.nbytes for plane in matrix.parameters()) == 75 * format.row_bytes(128)


def test_every_fp8_code_is_read_as_pytorch_reads_it():
    codes = torch.tensor([[code for code in range(256) if code & 127 != 127]], dtype=torch.uint8)
    got = Format("fp8").decode({"values": codes, "scales": torch.ones(1, 1)})
    assert torch.equal(got, codes.view(torch.float8_e4m3fn).float())


@formats
@pytest.mark.parametrize("kernels", ["torch", None])
@pytest.mark.parametrize("outputs", [75, 128])
def test_rows_are_written_and_read_in_place_in_any_layout(format, kernels, outputs):
    weight, x, ids = torch.randn(outputs, 128), torch.randn(5, 128), torch.tensor([[74, 0], [33, 0]])
    layer = Linear(matrix_of(weight, format))
    select_ops("cpu", kernels).pack(layer)
    addresses = [plane.data_ptr() for plane in layer.parameters()]
    weight[29:70] = torch.randn(41, 128)
    layer.weight.write(29, weight[29:70])
    expected = matrix_of(weight, format).read()
    assert addresses == [plane.data_ptr() for plane in layer.parameters()]
    assert torch.equal(layer.weight.read(), expected)
    assert torch.equal(layer.weight.read(slice(30, 67)), expected[30:67])
    assert torch.equal(layer.weight.read(ids), expected[ids])
    torch.testing.assert_close(layer(x), F.linear(x, expected), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(layer.weight.mix(x[:, :outputs]), x[:, :outputs] @ expected, atol=1e-4, rtol=1e-4)


def test_rows_that_do_not_fit_are_refused_before_any_is_written():
    matrix = matrix_of(torch.ones(75, 128))
    for start, shape in ((10, (66, 128)), (0, (1, 64)), (-1, (1, 128))):
        with pytest.raises(ValueError, match="don't fit"):
            matrix.write(start, torch.zeros(shape))
    assert matrix.read().eq(1).all()
