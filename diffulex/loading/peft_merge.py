"""peft's own merge of one module, for whatever is more than W + scale * B @ A: DoRA, PiSSA, embeddings and so on."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from diffulex.contract.errors import UsageError
from diffulex.loading.adapter import lora_config
from diffulex.loading.source import check_shape, some_of
from diffulex.loading.tensor_files import Stored
from diffulex.models.inspected import AdapterInfo

# The settings that choose modules or concern the whole model, switched off.
_ONE_MODULE = dict.fromkeys(
    (
        *("exclude_modules", "layers_to_transform", "layers_pattern", "layer_replication", "target_parameters"),
        *("modules_to_save", "trainable_token_indices", "task_type", "base_model_name_or_path", "megatron_config"),
    )
) | {"bias": "none", "ensure_weight_tying": False}


@torch.no_grad()
def merge(adapter: AdapterInfo, path: str, weight: Tensor, tensors: Mapping[str, Stored], embedding: bool) -> Tensor:
    """The merged weight of the module at `path`, whose `weight` is used up. `tensors` are the adapter's for it."""
    import peft

    owner = f"The adapter {adapter.location.name}"
    with torch.device("meta"):
        module = nn.Embedding(*weight.shape) if embedding else nn.Linear(*weight.shape[::-1])
    module.weight = nn.Parameter(weight)
    if not embedding:
        module.bias = nn.Parameter(torch.zeros(len(weight)))
    root: nn.Module = module
    for name in reversed(path.split(".")):
        root, inner = nn.Module(), root
        root.add_module(name, inner)
    config = lora_config(adapter, **_ONE_MODULE, target_modules=[path])
    # peft first draws the factors that it is about to load, and that must not move the user's generator.
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        try:
            model: Any = peft.get_peft_model(root, config)
            _check(owner, peft.get_peft_model_state_dict(model, save_embedding_layers=False), tensors)
            peft.set_peft_model_state_dict(model, {name: each.whole() for name, each in tensors.items()})
            return model.base_model.merge_and_unload().get_parameter(f"{path}.weight").detach()
        except UsageError:
            raise
        except (ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"{owner} can't be merged into {path}, says peft: {error}") from error


def _check(owner: str, wanted: Mapping[str, Tensor], tensors: Mapping[str, Stored]) -> None:
    if left := tensors.keys() - wanted.keys():
        raise UsageError(f"{owner} has tensors that the model has no place for: {some_of(left)}.")
    if missing := wanted.keys() - tensors.keys():
        raise UsageError(f"{owner} is incomplete: beside {some_of(tensors)} it lacks {some_of(missing)}.")
    for name, tensor in wanted.items():
        check_shape(owner, name, tensors[name].shape, tuple(tensor.shape))
