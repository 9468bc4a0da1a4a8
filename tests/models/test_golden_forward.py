import pytest
import torch

from support.models import GOLDEN, assert_golden, load_golden

FILES = sorted(path.stem for path in (GOLDEN / "forward").glob("*.safetensors") if path.stem != "modernbert")


@pytest.mark.parametrize("kernels", [None, "torch"], ids=["default", "torch"])
@pytest.mark.parametrize("name", FILES)
def test_logits_equal_the_authors(name, kernels):
    assert_golden(load_golden(name, kernels=kernels), name)


@pytest.mark.parametrize("name", [name for name in FILES if "+" in name])
def test_merged_adapters_give_the_same_logits(name):
    assert_golden(load_golden(name, pre_merge_lora=True), name)


@pytest.mark.parametrize("name", ["sdar", "llada+llada-ffout", "dream+dream-patterns"])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float16, 0.4), (torch.bfloat16, 3.0)])
def test_half_precision_stays_near_logits_that_spread_by_9(name, dtype, atol):
    model = load_golden(name, dtype=dtype)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert_golden(model, name, atol)
