"""Runs a torch module that keeps no K/V, under the same scheduler as our decoder.

A slot holds a position's inputs where it would hold its K/V. So pages, the prefix cache, branches and preemption work
as ever, and each forward computes every request from its start again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffulex.config import Config
from diffulex.engine.run.runner import Runner
from diffulex.engine.run.weights_fit import gib
from diffulex.kernels.batch import Batch
from diffulex.loading.torch_modules import load_module
from diffulex.models.shard import Shard
from diffulex.models.torch_module import Module

_LOGITS = 2**27
"""The most that one call of the module makes, unless a single text needs more."""


class _Text(NamedTuple):
    ids: Tensor
    positions: Tensor
    see: Tensor
    hidden: Tensor
    rows: Tensor
    """Its rows of the batch."""
    places: Tensor
    """Where in the text each of those lies."""


class ModuleRunner(Runner):
    def allocate_pool(self, num_pages: int | None) -> int:
        """Pages cost next to nothing here, so by default each request gets all that it could need."""
        options = self.config.options
        num_pages = num_pages or 2 * options.max_num_reqs * -(-self.max_keys // options.page_size)
        self._inputs = torch.zeros(4, (num_pages + 1) * options.page_size, dtype=torch.int32)
        return num_pages

    def describe(self) -> str:
        size = sum(each.numel() * each.element_size() for each in self._module.module.parameters())
        row = "p - 1" if self.config.model.alignment == "shift" else "p"
        return (
            f"as a torch module of {gib(size)}, in which row {row} predicts position p. This is the slow path: it has "
            "no K/V cache, and none of our kernels"
        )

    def forward(self, batch: Batch) -> Tensor:
        """The logits of `batch.wanted`, which stand in for hidden states."""
        hidden = torch.full_like(batch.ids, -1) if batch.blind is None else batch.blind
        self._inputs[:, batch.slots] = torch.stack([batch.ids, batch.positions, batch.see, hidden]).int()
        vocab_size = self.config.model.vocab_size
        out = torch.empty(len(batch.wanted), vocab_size, dtype=self.dtype, device=self.device)
        for group in self._groups(sorted(self._texts(batch), key=lambda text: len(text.ids)), _LOGITS // vocab_size):
            for text, logits in zip(group, self._run(group, batch), strict=True):
                wanted = torch.isin(batch.wanted, text.rows)
                out[wanted] = logits[text.places[batch.wanted[wanted] - text.rows[0]]].to(out.dtype)
        return out

    def copy_slots(self, pairs: Tensor) -> None:
        self._inputs[:, pairs[1]] = self._inputs[:, pairs[0]]

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def embed(self, ids: Tensor) -> Tensor:
        table: Any = self._module.table()
        with self._running():
            return table(self.upload(ids))

    def set_asleep(self, asleep: bool) -> None:
        """A module of the user's own stays where it is, since it may be the one in training."""
        if getattr(self.config.model.architecture, "module", None) is None:
            super().set_asleep(asleep)

    def close(self) -> None:
        vars(self).pop("_module", None)
        super().close()

    def _load(self, config: Config, shard: Shard) -> Any:
        self._module = Module(load_module(config.model, self.device, self.dtype))
        return self._module.module

    def _texts(self, batch: Batch) -> Iterator[_Text]:
        """Of the requests that predict something."""
        owners = set(batch.owners(batch.wanted.numpy()).tolist())
        for owner in sorted(owners):
            rows, size = torch.arange(*batch.starts[owner : owner + 2].tolist()), batch.page_size
            slots = (batch.page_table[owner, :, None] * size + torch.arange(size)).flatten()
            places = batch.anchors[rows]  # a row's anchor is its place, except in a self-conditioned model
            length = max(int(batch.see[rows].max()), int(places.max()) + 1)
            ids, positions, see, hidden = self._inputs[:, slots[:length]].long()
            yield _Text(ids, positions, see, hidden, rows, places)

    def _groups(self, texts: list[_Text], most_tokens: int) -> Iterator[list[_Text]]:
        """Neighbours in length that can share a call, and whose padding would be less than they are."""
        group: list[_Text] = []
        for text in texts:
            if group:
                length, shortest = len(text.ids), len(group[0].ids)
                alike = self._is_plain(text) == self._is_plain(group[0]) and length <= shortest * (
                    1 + self._module.pads
                )
                if not alike or length * (len(group) + 1) > most_tokens:
                    yield group
                    group = []
            group.append(text)
        yield from [group] if group else ()

    def _is_plain(self, text: _Text) -> bool:
        """Whether the module's own attention is the one wanted."""
        own = torch.arange(1, len(text.ids) + 1) if self._module.is_causal else len(text.ids)
        return bool(((text.see == own) & (text.hidden < 0)).all())

    def _run(self, texts: list[_Text], batch: Batch) -> Tensor:
        ids, positions, see, hidden = (pad_sequence([text[part] for text in texts], True) for part in range(4))
        keys, more = torch.arange(ids.shape[1]), dict[str, Tensor]()
        real = keys < torch.tensor([len(text.ids) for text in texts])[:, None]
        if not self._is_plain(texts[0]):
            visible = (keys < see[..., None]) & (keys != hidden[..., None])
            more["attention_mask"] = self._module.mask(visible | ~real[..., None])
        elif not real.all():
            more["attention_mask"] = real.long().to(self.device)
        if ((positions != keys) & real).any():
            more["position_ids"] = positions.to(self.device)
        if batch.soft is None or batch.is_soft is None:
            return self._module.logits(ids.to(self.device), **more)
        vectors = self.embed(ids).clone()
        for own, text in zip(vectors, texts, strict=True):
            is_soft = batch.is_soft[text.rows]
            own[text.places[is_soft]] = batch.soft[text.rows[is_soft]]
        return self._module.logits(None, inputs_embeds=vectors, **more)
