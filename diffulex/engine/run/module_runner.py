"""Runs a torch module that keeps no K/V, under the same scheduler as our decoder.

A slot holds a position's inputs where it would hold its K/V. So pages, the prefix cache, branches and preemption work
as ever, and each forward computes every request from its start again.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffulex.config import Config
from diffulex.console.terminal import gib
from diffulex.engine.run.head import Head
from diffulex.engine.run.runner import WHILE_LOADING, Runner
from diffulex.engine.run.soft import blend, soft_inputs
from diffulex.engine.run.ticket import Ticket
from diffulex.engine.run.weights_fit import check_weights_fit
from diffulex.engine.work import Work
from diffulex.kernels.batch import Batch, upload
from diffulex.loading.torch_modules import load_module
from diffulex.models.torch_module import Module

_LOGITS = 2**27
"""The most that one call of the module makes, unless a single text needs more."""


class _Text(NamedTuple):
    ids: Tensor
    positions: Tensor
    see: Tensor
    blind: Tensor
    rows: Tensor
    """Its rows of the batch."""
    places: Tensor
    """Where in the text each of those lies."""


class ModuleRunner(Runner):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # A module of the user's own is loaded already, and stays where it is, since it may be the one in training.
        self._is_ours = getattr(config.model.architecture, "module", None) is None
        if self._is_ours:
            check_weights_fit(config)
        with self.on_device(WHILE_LOADING):
            self._module = Module(load_module(config.model, self.device, self.dtype))
        self.model = self._module.module

    def launch(self, work: Work) -> Ticket:
        batch, facts = work.batch, self.config.model
        self._move(work)
        blind = torch.full_like(batch.ids, -1) if batch.blind is None else batch.blind
        self._inputs[:, batch.slots] = torch.stack([batch.ids, batch.positions, batch.see, blind]).int()
        with self.on_device():
            if work.soft is not None:
                blank = torch.zeros(len(batch.ids), facts.hidden_size, dtype=self.dtype, device=self.device)
                batch.soft = soft_inputs(work.soft, blank, functools.partial(blend, self.embed))
            out = torch.empty(len(batch.wanted), facts.vocab_size, dtype=self.dtype, device=self.device)
            texts = sorted(self._texts(batch), key=lambda text: len(text.ids))
            for group in self._groups(texts, _LOGITS // facts.vocab_size):
                for text, logits in zip(group, self._run(group, batch), strict=True):
                    wanted = torch.isin(batch.wanted, text.rows)
                    out[wanted] = logits[text.places[batch.wanted[wanted] - text.rows[0]]].to(out.dtype)
            return Ticket(Head(self.ops, facts, lambda logits, _: logits).run(out, work))

    def open_pool(self) -> int:
        """Pages cost next to nothing here, so by default each request gets all that it could need."""
        options = self.config.options
        num_pages = options.num_pages or 2 * options.max_num_reqs * -(-self.max_keys // options.page_size)
        self._inputs = torch.zeros(4, (num_pages + 1) * options.page_size, dtype=torch.int32)
        self._swapped: dict[int, Tensor] = {}
        return num_pages

    def embed(self, ids: Tensor) -> Tensor:
        table: Any = self._module.table()
        return table(upload(ids, self.device))

    def describe(self) -> str:
        size = sum(each.nbytes for each in self.model.parameters())
        return (
            f"{self.device} in {self.config.options.dtype} as a torch module of {gib(size)}. This is the slow path: it "
            "has no K/V cache, and none of our kernels"
        )

    def set_asleep(self, asleep: bool) -> None:
        if self._is_ours and self.device.type == "cuda":
            self.model.to("cpu" if asleep else self.device)
            torch.cuda.empty_cache()

    def close(self) -> None:
        vars(self).pop("_module", None)
        super().close()

    def _move(self, work: Work) -> None:
        if work.copies is not None:
            self._inputs[:, work.copies[1]] = self._inputs[:, work.copies[0]]
        for req_id, slots, is_out in work.swaps:
            if slots is None:
                self._swapped.pop(req_id, None)
            elif is_out:
                self._swapped[req_id] = self._inputs[:, slots]
            else:
                self._inputs[:, slots] = self._swapped.pop(req_id)

    def _texts(self, batch: Batch) -> Iterator[_Text]:
        """Of the requests that predict something."""
        owners = set(batch.owners(batch.wanted.numpy()).tolist())
        for owner in sorted(owners):
            rows = torch.arange(*batch.starts[owner : owner + 2].tolist())
            places = batch.anchors[rows]  # a row's anchor is its place, except in a self-conditioned model
            length = max(int(batch.see[rows].max()), int(places.max()) + 1)
            ids, positions, see, blind = self._inputs[:, batch.slots_at(owner, np.arange(length))].long()
            yield _Text(ids, positions, see, blind, rows, places)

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
        return bool(((text.see == own) & (text.blind < 0)).all())

    def _run(self, texts: list[_Text], batch: Batch) -> Tensor:
        ids, positions, see, blind = (pad_sequence([text[part] for text in texts], True) for part in range(4))
        keys, more = torch.arange(ids.shape[1]), dict[str, Tensor]()
        real = keys < torch.tensor([len(text.ids) for text in texts])[:, None]
        if not self._is_plain(texts[0]):
            visible = (keys < see[..., None]) & (keys != blind[..., None])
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
