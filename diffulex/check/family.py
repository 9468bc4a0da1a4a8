"""Holds a model family to a reference module, layer by layer."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from diffulex.check.witness import CheckFailed
from diffulex.config import resolve_config
from diffulex.contract.errors import UsageError
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.models.torch_module import Module, ModuleArchitecture

_LENGTH = 64


def check_family(model: str | os.PathLike[str], reference: nn.Module, **options: Any) -> list[str]:
    """Raise `CheckFailed` at the first layer that differs from the reference's. Otherwise give what was compared.

    `model` and `options` are as for `Diffulex`, and `reference` is the same checkpoint as a module that follows
    transformers' calling convention. Both run one random text, under the reference's own attention and in its dtype.
    """
    theirs = Module(reference)
    config = resolve_config(os.fspath(model), {"dtype": str(theirs.dtype).removeprefix("torch."), **options})
    if isinstance(architecture := config.model.architecture, ModuleArchitecture):
        raise UsageError(f"{config.model.name} runs as transformers' own module, so there is no family to check.")
    if theirs.vocab_size != architecture.vocab_size:
        raise CheckFailed(f"The reference has {theirs.vocab_size} ids, and the family {architecture.vocab_size}.")
    length = min(_LENGTH, architecture.max_positions)
    ids = torch.randint(config.model.num_tokens, (length,), generator=torch.Generator().manual_seed(0))
    runner = DecoderRunner(config)
    ours: Any = runner.model
    try:
        layers = list(reference.get_submodule(architecture.names.layers).children())
    except AttributeError:
        raise UsageError(
            f"The reference has no layers at {architecture.names.layers}, as the checkpoint has."
        ) from None
    if len(layers) != len(ours.layers):
        raise CheckFailed(f"The reference has {len(layers)} layers, and the family {len(ours.layers)}.")

    with _streams(layers, lambda output: output[0] if isinstance(output, tuple) else output) as expected:
        expected.append(theirs.logits(ids[None].to(theirs.device)))
    with _streams(ours.layers, lambda pair: pair[0] if pair[1] is None else pair[0] + pair[1]) as got:
        got.append(runner.logits_of(ids, theirs.is_causal))

    names = ["the embedding", *(f"layer {index}" for index in range(len(layers))), "the final norm and the head"]
    tolerance, passed = max(1e-3, 8 * torch.finfo(theirs.dtype).eps), []
    for name, mine, wanted in zip(names, got, expected, strict=True):
        mine, wanted = mine.float().cpu(), wanted[0].float().cpu()
        if mine.shape != wanted.shape:
            raise CheckFailed(f"The first difference is in {name}: the shape {[*mine.shape]}, for {[*wanted.shape]}.")
        errors = (mine - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-20)
        if not errors.max() <= tolerance:
            first = int((~(errors <= tolerance)).nonzero()[0])
            raise CheckFailed(
                f"The first difference is in {name}, from position {first} on: its output is off by up to "
                f"{errors.max():.2g} of its length, where rounding explains {tolerance:.2g}."
            )
        passed.append(f"{name}, within {errors.max():.1g}")
    return passed


@contextlib.contextmanager
def _streams(layers: Sequence[nn.Module], stream_of: Any) -> Iterator[list[Tensor]]:
    """The input of the first layer, and the residual stream after each."""
    found: list[Tensor] = []

    def note_input(module: nn.Module, args: Any, kwargs: Any) -> None:
        found.append((args[0] if args else kwargs["hidden_states"]).clone())

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(layers[0].register_forward_pre_hook(note_input, with_kwargs=True))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, out: found.append(stream_of(out).clone())))
        yield found
