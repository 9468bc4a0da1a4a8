"""Train the bundled model from scratch: `python -m diffulex.bench.demo.train --output diffulex/demo`.

The defaults produced the bundled weights, in 21 minutes on one core of an AMD EPYC with torch 2.13. Another CPU or
torch version may round differently and give different weights.

Training takes 2,200 batches of 24 generated problems, with Muon for the layers' matrices and AdamW for the rest. The
loss is the cross-entropy of masked answer tokens. Attention is block-causal from position 0, the prompt is never
masked, and EOS fills the last block. A noisy block sees clean text before it, or sometimes one more noisy block, as
it does under `multi_bd`.
"""

import argparse
import json
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from tokenizers import Tokenizer
from tqdm import tqdm
from transformers import Qwen3Config, Qwen3ForCausalLM

from .batches import Batch, generate_batches
from .muon import Muon
from .problems import generate_problems
from .tokenizer import EOS_ID, MASK_ID, PAD_ID, save_tokenizer, train_tokenizer

_STEPS = 2200
_BATCH_SIZE = 24
_WARMUP_STEPS = 50
_DECAY_SHARE = 0.6
_SAVE_EVERY = 250
_TOKENIZER_PROBLEMS = 2000
_BLOCK_SIZE = 16
_MAX_POSITIONS = 2048


def train(output: Path, steps: int, seed: int) -> None:
    """Train for `steps` batches of fresh problems, saving an SDAR checkpoint to `output` along the way."""
    output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    tokenizer = train_tokenizer(islice(generate_problems("train", seed), _TOKENIZER_PROBLEMS))
    # SDAR computes what Qwen3 does, under another attention mask.
    model = Qwen3ForCausalLM(Qwen3Config(**_architecture(tokenizer)))
    optimizers = _build_optimizers(model)
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, lambda step: _lr_factor(step, steps)) for o in optimizers]
    batches = generate_batches(generate_problems("train", seed), tokenizer, _BATCH_SIZE, seed)

    progress = tqdm(range(1, steps + 1), unit="step")
    for step in progress:
        loss = _loss(model, next(batches))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if step % _SAVE_EVERY == 0 or step == steps:
            _save(model, tokenizer, output)


def _architecture(tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 32,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000.0,
        "max_position_embeddings": _MAX_POSITIONS,
        "tie_word_embeddings": False,
        "eos_token_id": EOS_ID,
        "pad_token_id": PAD_ID,
    }


def _build_optimizers(model: Qwen3ForCausalLM) -> list[torch.optim.Optimizer]:
    matrices = [p for name, p in model.named_parameters() if name.endswith("_proj.weight")]
    others = [p for name, p in model.named_parameters() if not name.endswith("_proj.weight")]
    with torch.no_grad():
        # Muon's updates are large; embeddings of the default size would drown in what the layers add.
        model.model.embed_tokens.weight.normal_(std=0.5)
    return [
        Muon(matrices, lr=0.01, momentum=0.9, weight_decay=0.05),
        torch.optim.AdamW(others, lr=0.006, betas=(0.9, 0.98), weight_decay=0.0),
    ]


def _lr_factor(step: int, steps: int) -> float:
    return min((step + 1) / _WARMUP_STEPS, 1.0, (steps - step) / (_DECAY_SHARE * steps))


def _loss(model: Qwen3ForCausalLM, batch: Batch) -> torch.Tensor:
    hidden = model.model(
        input_ids=batch.input_ids, position_ids=batch.positions, attention_mask=batch.visible, use_cache=False
    ).last_hidden_state
    return torch.nn.functional.cross_entropy(model.lm_head(hidden[batch.input_ids == MASK_ID]), batch.targets)


def _save(model: Qwen3ForCausalLM, tokenizer: Tokenizer, folder: Path) -> None:
    config = {
        "model_type": "sdar",
        "architectures": ["SDARForCausalLM"],
        **_architecture(tokenizer),
        "mask_token_id": MASK_ID,
        "block_size": _BLOCK_SIZE,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (folder / "model.safetensors").write_bytes(save(model.state_dict(), metadata={"format": "pt"}))
    save_tokenizer(tokenizer, folder, _MAX_POSITIONS)


def main() -> None:
    """Parse the command line and train."""
    parser = argparse.ArgumentParser(description="Train the bundled demo model from scratch on the CPU.")
    parser.add_argument("--output", type=Path, default=Path("demo-model"), help="checkpoint folder (%(default)s)")
    parser.add_argument("--steps", type=int, default=_STEPS, help="number of batches (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights, problems and noise (%(default)s)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    # The thread count changes the order of sums, and so the weights.
    torch.set_num_threads(1)
    train(args.output, args.steps, args.seed)


if __name__ == "__main__":
    main()
