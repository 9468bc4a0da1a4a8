"""The golden checkpoints as transformers' own models, which take any attention mask."""

import functools
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from support import checkpoint

_TYPES = {"sdar": "qwen3", "a2d-qwen3": "qwen3", "dream": "qwen2", "fast-dllm-v2": "qwen2"}


@functools.cache
def stock(name):
    folder = Path(checkpoint(name))
    settings = json.loads((folder / "config.json").read_text())
    for key in ("model_type", "architectures", "auto_map"):
        settings.pop(key, None)
    config = transformers.AutoConfig.for_model(_TYPES[name], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tensors = {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}
    loaded = model.load_state_dict(tensors, strict=False)
    assert not loaded.unexpected_keys and set(loaded.missing_keys) <= {"lm_head.weight"}
    return model


@torch.inference_mode()
def run_stock(model, ids, block=None, **outputs):
    """With blocks of this size that see themselves and all before them, or else with full attention."""
    blocks = torch.arange(len(ids)) // (block or len(ids))
    mask = torch.zeros(len(ids), len(ids)).masked_fill(blocks[:, None] < blocks, -torch.inf)
    return model(torch.tensor([ids]), attention_mask=mask[None, None], use_cache=False, **outputs)
