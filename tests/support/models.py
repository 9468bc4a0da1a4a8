"""Running a decoder without the engine, and editing copies of the golden checkpoints."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from diffulex.contract.engine_options import EngineOptions
from diffulex.kernels import Format, Matrix, Pool, select_ops
from diffulex.kernels.batch import Batch
from diffulex.loading import inspect_model, load_model
from diffulex.models.shard import WHOLE

GOLDEN = Path(__file__).parents[1] / "golden"
CHECKPOINTS = GOLDEN / "checkpoints"
ADAPTERS = GOLDEN / "adapters"


def inspect(folder, **options):
    return inspect_model(str(folder), EngineOptions(**options))


def load(folder, *, dtype=torch.float32, shard=WHOLE, kernels="torch", **options):
    merge = options.get("pre_merge_lora", False)
    info = inspect(folder, **options)
    return load_model(info, ops=select_ops("cpu", kernels), device="cpu", dtype=dtype, merge_lora=merge, shard=shard)


def matrix_of(weight, format=None):
    """A matrix that holds `weight`, or a stack of them."""
    stacked = weight.dim() == 3
    matrix = Matrix(*weight.shape[-2:], format or Format.of(weight.dtype), experts=len(weight) if stacked else None)
    for expert, each in enumerate(weight) if stacked else [(None, weight)]:
        matrix.write(0, each, expert)
    return matrix


def one_request(ids, see=None, **fields):
    """A batch of one request from position 0, in one page. Causal unless `see` says otherwise."""
    positions = torch.arange(len(ids))
    see = positions + 1 if see is None else see
    defaults = {"positions": positions, "slots": positions, "anchors": positions, "wanted": positions}
    return Batch(
        ids=ids,
        see=see,
        starts=torch.tensor([0, len(ids)]),
        page_table=torch.tensor([[0]]),
        page_size=len(ids),
        max_keys=int(see.max()),
        **defaults | fields,
    )


@torch.inference_mode()
def logits_of(model, ids, see=None, **fields):
    batch = one_request(ids, see, **fields)
    pool = Pool(model.attention_shapes, 1, len(ids), model.embedding.dtype, torch.device("cpu"))
    return model.logits(model(batch, model.ops.attention(batch, pool)))


def some_ids(count=24, seed=0):
    return torch.randint(0, 316, (count,), generator=torch.Generator().manual_seed(seed))


def load_golden(name, **options):
    """The model of a file in golden/forward, such as "llada+llada-qv"."""
    checkpoint, _, adapter = name.partition("+")
    return load(CHECKPOINTS / checkpoint, lora_path=ADAPTERS / adapter if adapter else None, **options)


def assert_golden(model, name, atol=2e-3):
    model.ops.pack(model)
    tensors = load_file(GOLDEN / "forward" / f"{name}.safetensors")
    cases = {key.rpartition(".")[0] for key in tensors}
    assert cases
    for case in sorted(cases):
        visible = tensors[f"{case}.visible"].bool()
        see, order = visible.sum(-1).sort(stable=True)  # in this order each row sees a prefix of the others
        assert torch.equal(visible[order][:, order], torch.arange(len(see)) < see[:, None])
        logits = logits_of(model, tensors[f"{case}.input_ids"].long()[order], see, positions=order)
        torch.testing.assert_close(logits.float(), tensors[f"{case}.logits"][order], atol=atol, rtol=0)


def copy_of(folder, tmp_path):
    """A writable copy, under the same name."""
    return shutil.copytree(folder, tmp_path / folder.name, copy_function=shutil.copyfile)


def copy_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(CHECKPOINTS / "sdar" / name, folder / name)


def edit_json(path, **changes):
    """Set keys, and remove those set to `...`."""
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def edit_tensors(path, changes):
    """Set tensors, and remove those set to `...`."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not ...}, path)


def skeleton(folder):
    """Linear layers under the checkpoint's names. That is all PEFT needs to make and merge an adapter."""
    root = nn.Module()
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.dim() == 2:
            *parents, leaf, _ = name.split(".")
            module = root
            for parent in parents:
                if parent not in dict(module.named_children()):
                    module.add_module(parent, nn.Module())
                module = module.get_submodule(parent)
            module.add_module(leaf, nn.Linear(*tensor.shape[::-1], bias=False))
            module.get_submodule(leaf).weight.data.copy_(tensor)
    return root


def adapt(model, folder, **settings):
    import peft

    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | settings))
    adapted.save_pretrained(folder)
    return adapted
