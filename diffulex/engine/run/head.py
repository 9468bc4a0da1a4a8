"""From hidden states to samples: the head, the logit stages and the draw, over bounded chunks of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffulex.contract.errors import StrategyError
from diffulex.contract.facts import ModelFacts
from diffulex.engine.run.bias import add_biases
from diffulex.engine.run.paths import constrain
from diffulex.engine.run.ticket import Sampled
from diffulex.engine.work import Hooked, Work
from diffulex.kernels import Ops
from diffulex.kernels.batch import upload
from diffulex.kernels.sampling import RESULTS
from diffulex.models.shard import WHOLE, Shard

CHUNK_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 27, "mps": 1 << 25}
"""Logits that exist at once, by device type."""
_STAGED_ELEMENTS = 1 << 25
"""Those that go through stages, which see them in float32. A single run may have more."""


@dataclass(frozen=True)
class Head:
    ops: Ops
    model: ModelFacts
    logits: Callable[[Tensor, Tensor | None], Tensor]
    """Of hidden states, each with its adapter's slot."""
    expected_embedding: Callable[[Tensor], Tensor] | None = None
    shard: Shard = WHOLE

    def run(self, hidden: Tensor, work: Work, adapters: Tensor | None = None) -> Sampled:
        """`hidden` and `adapters` are on the device, with a row for each prediction."""
        table = work.table
        if not len(table):
            return Sampled(torch.zeros(0, len(RESULTS)))
        settings = upload(table.view(np.int32).reshape(len(table), -1), hidden.device)
        soft = np.flatnonzero(table["probs"])
        reach = range(soft[0], soft[-1] + 1) if len(soft) else range(0)
        return self.sample(hidden, adapters, settings, int(table["best"].max()), reach, work)

    def sample(
        self,
        hidden: Tensor,
        adapters: Tensor | None,
        settings: Tensor,
        best: int,
        soft: range,
        work: Work | None = None,
    ) -> Sampled:
        """The rows in `soft` get their expected embeddings. Without `work` there are no stages."""
        results, values = list[Tensor](), list[Tensor | Exception]()
        embeddings = hidden.new_empty(len(hidden), self.model.hidden_size) if soft else None
        for start, end, is_changed in self._chunks(hidden, work.logit_runs if work else ()):
            logits = self.logits(hidden[start:end], None if adapters is None else adapters[start:end]).contiguous()
            first, last = max(start, soft.start), min(end, soft.stop)
            odds = None
            if is_changed:
                assert work is not None
                logits = logits.float()
                values += [_hooked(logits, start, each) for each in work.hooks if start <= each.rows.start < end]
                if biased := [each for each in work.biased if start <= each.rows[0] < end]:
                    add_biases(logits, start, biased)
                if chains := [each for each in work.chains if start <= each.steps[-1, 0] < end]:
                    odds = constrain(logits, start, chains, work.table)
                if first < last and self.shard.size > 1:  # only rank 0 has the stages, and all need the probabilities
                    self.shard.sum(logits.zero_() if self.shard.rank else logits)
            results.append(self.ops.sample(logits, self.model.num_tokens, settings[start:end], best))
            if odds is not None:
                odds.weigh(results[-1])
            if first < last:
                assert embeddings is not None and self.expected_embedding is not None
                embeddings[first:last] = self.expected_embedding(logits[first - start : last - start])
            del logits  # or two chunks would be alive at once
        return Sampled(results[0] if len(results) == 1 else torch.cat(results), embeddings, values)

    def divergences(self, first: Tensor, second: Tensor, adapters: Tensor | None) -> Tensor:
        """[n, 2]: the KL divergence of each first row's distribution from the second's, and if the argmaxes agree."""
        found, size = [], max(1, CHUNK_ELEMENTS[first.device.type] // (8 * self.model.vocab_size))
        for start in range(0, len(first), size):
            rows = slice(start, start + size)
            slots = None if adapters is None else adapters[rows].repeat(2)
            logits = self.logits(torch.cat([first[rows], second[rows]]), slots)[:, : self.model.num_tokens].float()
            if (mask := self.model.mask_token_id) is not None:
                logits[:, mask : mask + 1] = -torch.inf
            p, q = logits.softmax(1).chunk(2)
            # A floor under each probability keeps it finite where float32 has rounded one to zero.
            kl = (p * ((p + 1e-12).log_() - (q + 1e-12).log_())).sum(1)
            found.append(torch.stack([kl, p.argmax(1) == q.argmax(1)], 1))
        return torch.cat(found)

    def _chunks(self, hidden: Tensor, runs: Sequence[range]) -> Iterator[tuple[int, int, bool]]:
        """The rows before the first run in near-equal parts, since a small remainder would read the head for little."""
        start = runs[0].start if runs else len(hidden)
        parts = -(-start // max(1, CHUNK_ELEMENTS[hidden.device.type] // self.model.vocab_size))
        yield from ((start * part // parts, start * (part + 1) // parts, False) for part in range(parts))
        for run in runs[1:]:
            if (run.stop - start) * self.model.vocab_size > _STAGED_ELEMENTS:
                yield start, run.start, True
                start = run.start
        if runs:
            yield start, len(hidden), True


def _hooked(chunk: Tensor, start: int, call: Hooked) -> Tensor | Exception:
    """Pass the hook's rows of the chunk through it, in place. Gives what it raised, or else its values.

    Their first column is the row's first logit as the model gave it, which shows whose fault a NaN is.
    """
    logits = chunk[call.rows.start - start : call.rows.stop - start]
    shapes = sorted({(count, logits.shape[1]) for count in (call.own, len(logits))})
    try:
        first = logits[:, :1].clone()
        result = call.hook.function(logits, *call.hook.arguments)
        rows, values = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not (isinstance(rows, Tensor) and tuple(rows.shape) in shapes):
            found = f"the shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
            allowed = " or ".join(map(str, shapes))
            raise StrategyError(
                f"Its hook must return logits of the shape {allowed}, or those and values, not {found}."
            )
        values = rows[:, :0] if values is None else values
        if not (isinstance(values, Tensor) and values.dim() == 2 and len(values) == len(rows)):
            raise StrategyError(
                f"Its hook's values must be a tensor with a row for each of its {len(rows)} rows of logits."
            )
        values = torch.cat([first[: len(rows)], values.to(logits)], 1)
        if rows is not logits:
            logits[: len(rows)] = rows.clone() if rows.untyped_storage() is logits.untyped_storage() else rows
        return values
    except Exception as error:
        return error
