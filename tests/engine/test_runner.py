import gc
import weakref

import pytest
import torch

from diffulex.kernels.selfcheck import random_batch
from support import decode_file, load, load_for, run_golden

FILES = ["block.sdar", "multi_bd.sdar", "multi_bd.fast-dllm-v2", "fast_dllm_v1.dream", "dmax.llada2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES[:3])
def test_golden_cases_through_the_triton_kernels(name):
    pytest.importorskip("triton")
    file = decode_file(name)
    with load_for(file, kernels="triton", device=None, page_size=8) as llm:
        assert llm._backend.runner.ops.name == "triton"
        run_golden(llm, sorted(file["cases"], key=lambda case: case["forwards"])[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("how", [{}, {"enforce_eager": True}, {"kernels": "torch"}], ids=["graphs", "eager", "torch"])
@pytest.mark.parametrize("name", FILES)
def test_golden_cases_on_a_gpu(name, how):
    file = decode_file(name)
    with load_for(file, device="cuda", num_pages=None, gpu_memory_utilization=0.2, **how) as llm:
        assert (llm._backend.runner.graphs is not None) == (not how)
        run_golden(llm, file["cases"])


@pytest.mark.parametrize("soft", [False, True])
def test_a_batch_travels_as_one_aligned_tensor(soft):
    batch, _ = random_batch([(0, 4), (3, 6)], 2, torch.manual_seed(0))
    batch.is_soft = batch.positions % 2 == 0 if soft else None
    flat = batch.packed()
    arrived = batch.view_of(flat)
    torch.testing.assert_close(vars(arrived), vars(batch))
    for name in vars(batch).keys() - {"is_soft"}:
        if isinstance(view := vars(arrived)[name], torch.Tensor):
            assert view.untyped_storage().data_ptr() == flat.data_ptr() and view.data_ptr() % 16 == 0


def test_closing_frees_the_weights_and_the_pool():
    runner = load("sdar")._backend.runner
    held = [weakref.ref(runner.model), weakref.ref(runner.pool)]
    runner.close()
    runner.close()
    gc.collect()
    assert [reference() for reference in held] == [None, None]
