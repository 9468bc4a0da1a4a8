"""One rank of tests/models/test_sharding.py: python -m support.sharded_ranks FOLDER RANK SIZE."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from diffulex.loading import Shard
from support.models import GOLDEN, assert_golden, load, load_golden, logits_of, some_ids


@torch.inference_mode()
def outputs(model):
    ids, generator = some_ids(), torch.Generator().manual_seed(0)
    probs = torch.randn(24, model.architecture.vocab_size, generator=generator).mul(4).softmax(-1)
    soft = model.expected_embedding(probs)
    mixed = logits_of(model, ids, soft=soft, is_soft=ids % 2 == 0)
    return soft, mixed, logits_of(model, ids, wanted=ids[:0]), model.embed(torch.arange(model.architecture.vocab_size))


def main(folder, shard):
    store = dist.FileStore(str(folder / f"store-{shard.size}"), shard.size)
    dist.init_process_group("gloo", store=store, rank=shard.rank, world_size=shard.size, timeout=timedelta(seconds=60))
    for file in sorted(set((GOLDEN / "forward").glob("*.safetensors")) - {GOLDEN / "forward/modernbert.safetensors"}):
        for merge in (False, True) if "+" in file.stem else (False,):
            assert_golden(load_golden(file.stem, shard=shard, pre_merge_lora=merge), file.stem)
    for config in sorted(folder.glob("*/config.json")):
        whole, part = load(config.parent), load(config.parent, shard=shard)
        torch.testing.assert_close(outputs(part), outputs(whole), atol=5e-4, rtol=0)
        print(config.parent.name)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Shard(int(sys.argv[2]), int(sys.argv[3])))
