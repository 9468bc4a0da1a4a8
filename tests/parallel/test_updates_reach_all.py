import pytest

from diffulex.parallel.data import link
from support import load
from support.models import CHECKPOINTS, adapt, skeleton
from support.replicas import ThreadLink
from support.updates import OPTIONS, answers, assert_same, check_adapters, check_updates


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize("size", ["tensor_parallel_size", "data_parallel_size"])
def test_adapters_and_updates_reach_every_rank_and_replica(size, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "RayLink", ThreadLink)
    folder = tmp_path / "adapter"
    model = adapt(skeleton(CHECKPOINTS / "dream"), folder, target_modules=["o_proj", "lm_head"], lora_bias=True)
    with load("dream", **OPTIONS, **{size: 2}) as llm:
        check_adapters(llm)
        check_updates(llm, tmp_path)
        llm.update_weights(model, "new")
        assert_same(answers(llm, ["new"] * 4), answers(load("dream", lora_path=folder, **OPTIONS)) * 4)
