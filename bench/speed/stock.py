"""The same decoding as a loop over stock transformers.

It is what a careful user would write: K/V are cached, the prompt goes in at once, passes that only store K/V skip the
head, and the last block is never stored.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, DynamicCache, TopPLogitsWarper
from transformers.utils import logging

from .shapes import MASK, Shape, weights_in
from .works import Tokens, Work


class StockLoop:
    def __init__(self, shape: Shape, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        assert shape.twin is not None
        logging.disable_progress_bar()
        config = AutoConfig.for_model(shape.twin, **shape.config)
        kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model = kind.from_pretrained(None, config=config, state_dict=weights_in(folder), dtype=dtype)
        self._model = model.to(device)
        self._device = device
        # transformers is renaming it.
        renamed = "cache" in inspect.signature(model.model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"

    def one_at_a_time(self, work: Work, prompts: Tokens) -> Tokens:
        return [self.batched(work, [prompt])[0] for prompt in prompts]

    @torch.inference_mode()
    def batched(self, work: Work, prompts: Tokens) -> Tokens:
        ids = torch.tensor([prompt + [MASK] * work.tokens for prompt in prompts], device=self._device)
        ids = ids.repeat_interleave(work.answers, 0)
        first, stored, cache = len(prompts[0]), 0, DynamicCache()
        for start in range(first, work.length, work.block):
            end = start + work.block
            if not work.full_attention:
                self._forward(ids, stored, start, work.block, cache)
                stored = start
            for _ in range(work.steps_per_block):
                if work.full_attention:
                    hidden = self._forward(ids, 0, work.length, work.length, None)[:, start - 1 : end - 1]
                else:
                    hidden = self._forward(ids, start, end, work.block, cache)
                    cache.crop(-work.block)
                _write_best(ids[:, start:end], self._model.lm_head(hidden), work)
        return ids[:, first:].tolist()

    def _forward(self, ids: Tensor, start: int, end: int, block: int, cache: DynamicCache | None) -> Tensor:
        positions = torch.arange(end, device=self._device)
        visible = positions // block <= positions[start:, None] // block
        return self._model.model(
            input_ids=ids[:, start:end],
            position_ids=positions[None, start:],
            attention_mask=visible[None, None],
            use_cache=cache is not None,
            **{self._cache_argument: cache},
        ).last_hidden_state


def _write_best(block: Tensor, logits: Tensor, work: Work) -> None:
    logits[..., MASK] = -torch.inf
    if work.temperature:
        confidence, tokens = _draw(logits.float() / work.temperature, work.top_p or 1)
    else:
        confidence, tokens = logits.softmax(-1, dtype=torch.float32).max(-1)
    count = work.block // work.steps_per_block
    best = confidence.masked_fill_(block != MASK, -1).sort(descending=True, stable=True).indices[:, :count]
    block.scatter_(1, best, tokens.gather(1, best))


def _draw(logits: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """As `generate` draws. The confidence is read before the filter, as the engine's is."""
    kept = TopPLogitsWarper(top_p)(None, logits.flatten(0, 1))
    tokens = torch.multinomial(kept.softmax(-1), 1).view(*logits.shape[:2], 1)
    return logits.softmax(-1).gather(-1, tokens)[..., 0], tokens[..., 0]
