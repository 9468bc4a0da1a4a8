"""A torch module that follows transformers' calling convention, in place of our decoder. It keeps no K/V."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from diffulex.contract.errors import UsageError
from diffulex.contract.facts import Need
from diffulex.models.architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class ModuleArchitecture(Architecture):
    """Of a network whose layers are not ours to know."""

    layers: tuple[()] = ()
    norm_eps: float = 0.0
    tied_head: bool = False
    count: int
    """Of parameters."""
    offers: frozenset[Need]
    module: nn.Module | None = field(default=None, repr=False)
    """The user's own. Without one, transformers loads the checkpoint's."""

    def parameters(self) -> int:
        return self.count

    def tensor_parallel_sizes(self) -> tuple[int, ...]:
        return (1,)

    def check_tensor_parallel(self, size: int) -> None:
        if size != 1:
            raise UsageError("A model that runs as a torch module can't be split: tensor_parallel_size must be 1.")


class Module:
    """Calls the module without changing it, and finds out by trial what it does with its arguments."""

    def __init__(self, module: nn.Module) -> None:
        if (first := next((each for each in module.parameters() if each.is_floating_point()), None)) is None:
            raise UsageError(f"The module {type(module).__name__} has no weights.")
        self.module, self.device, self.dtype = module, first.device, first.dtype
        self._ids = torch.tensor([[4, 5, 6, 7, 8, 9]], device=self.device)
        try:
            self._plain = self.logits(self._ids)
        except Exception as error:
            raise UsageError(
                f"The module {type(module).__name__} must take `input_ids` of [batch, length] and give logits of "
                f"[batch, length, vocabulary], bare or as `.logits`. Trying that gave {type(error).__name__}: {error}"
            ) from error
        self.vocab_size = self._plain.shape[-1]
        self.is_causal = not self._sees_later_tokens()
        padded, real = torch.cat([self._ids, self._ids], 1), (torch.arange(12, device=self.device) < 6).long()[None]
        self.pads = self._agrees(self._plain, padded, attention_mask=real)
        """Padding on the right leaves a text's logits as they are."""

    def logits(self, ids: Tensor | None, **more: Any) -> Tensor:
        with self._evaluating():
            output = self.module(input_ids=ids, **more)
        logits = output if isinstance(output, Tensor) else output[0] if isinstance(output, tuple) else output.logits
        if logits.dim() != 3:
            raise ValueError(f"the logits have the shape {tuple(logits.shape)}")
        return logits

    def mask(self, visible: Tensor) -> Tensor:
        """[batch, queries, keys] as the additive mask that every one of transformers' attentions takes."""
        return torch.where(visible, 0, torch.finfo(self.dtype).min).to(self.device, self.dtype)[:, None]

    def table(self) -> nn.Module | None:
        """The input embedding, if the module names one."""
        with contextlib.suppress(AttributeError, NotImplementedError):
            return self.module.get_input_embeddings()  # type: ignore[operator]
        return None

    def offers(self) -> frozenset[Need]:
        everything, own = torch.ones(1, 6, 6, dtype=torch.bool), {"causal" if self.is_causal else "full"}
        full, causal = self.mask(everything), self.mask(everything.tril())
        # A mask replaces a sliding window too, on texts longer than this trial's.
        config = getattr(self.module, "config", None)
        has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ())
        takes_masks = (
            not has_window
            and self._agrees(self._plain, self._ids, attention_mask=causal if self.is_causal else full)
            and self._sees_later_tokens(attention_mask=full)
            and not self._sees_later_tokens(attention_mask=causal)
        )
        counted, table = torch.arange(6, device=self.device)[None], self.table()
        with self._evaluating():
            vectors = table and table(self._ids)
        found = {
            **dict.fromkeys(("full", "causal", "mask"), takes_masks),
            "positions": self._agrees(self._plain, self._ids, position_ids=counted)
            and not self._agrees(self._plain, self._ids, position_ids=3 * counted),
            "soft": table is not None and self._agrees(self._plain, None, inputs_embeds=vectors),
        }
        return frozenset(own | {need for need in found if found[need]})  # type: ignore[arg-type, misc]

    def _sees_later_tokens(self, **more: Any) -> bool:
        other = torch.cat([self._ids[:, :3], self._ids[:, :3]], 1)
        first, second = (self.logits(ids, **more)[:, :3] for ids in (self._ids, other))
        return not torch.allclose(first, second, 1e-6, 1e-6)

    def _agrees(self, expected: Tensor, ids: Tensor | None, **more: Any) -> bool:
        try:
            got = self.logits(ids, **more)[:, : expected.shape[1]]
        except Exception:  # Modules refuse an argument in every way there is.
            return False
        tolerance = max(1e-4, 4 * torch.finfo(self.dtype).eps) * expected.abs().max()
        return bool((got - expected).abs().max() <= tolerance)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """The user may go on training it, so it keeps its mode, and caches no tensor from inference mode."""
        training = [each for each in self.module.modules() if each.training]
        for each in training:
            each.training = False
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            for each in training:
                each.training = True
