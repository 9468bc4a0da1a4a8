"""Rotary position embeddings: from a config's settings to frequencies."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diffulex.models.config_file import ConfigFile


@dataclass(frozen=True)
class QueryGrowth:
    """Far from the start, queries are scaled up, which keeps attention sharp over many keys."""

    beta: float
    period: int

    def gain(self, positions: Tensor) -> Tensor:
        """[T, 1, 1] float32"""
        return 1 + self.beta * (positions[:, None, None] // self.period).float().log1p()


@dataclass(frozen=True)
class Rope:
    """With n frequencies, channel j of a head rotates with channel j + n. Channels from 2n on pass through."""

    frequencies: tuple[float, ...] = field(repr=False)
    gain: float = 1.0
    """Multiplies cosine and sine."""
    query_growth: QueryGrowth | None = None


def read_rope(config: ConfigFile, head_dim: int, *, share: float = 1.0) -> Rope:
    """Read `rope_theta` with `rope_scaling`, or the `rope_parameters` that transformers 5 writes in their place."""
    # A user who adds `rope_scaling` to a file from transformers 5 leaves the theta in `rope_parameters`.
    sections = [config.section("rope_parameters"), config.section("rope_scaling")]
    nested = sections["rope_scaling" in config]
    if any(isinstance(value, dict) for value in nested.values.values()):
        raise nested.error("RoPE settings that differ by layer are not supported for this family")
    outer = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
    merged = {key: config.values[key] for key in outer if key in config.values}
    for section in sections:
        merged |= {key: value for key, value in section.values.items() if value is not None or key not in merged}
    if "type" in nested or "factor" in nested:
        merged["rope_type"] = nested.text("type" if "type" in nested and "rope_type" not in nested else "rope_type")
    settings = ConfigFile(merged, config.origin)
    rope = rope_from(settings, head_dim, share)
    config.read.update(outer)
    for section in sections:
        section.read.update(settings.read, ["type", "original_max_position_embeddings"])
    return rope


def rope_from(settings: ConfigFile, head_dim: int, share: float = 1.0) -> Rope:
    """`settings` is one flat `rope_parameters` object."""
    kind = settings.text("rope_type", "default")
    dims = int(head_dim * settings.number("partial_rotary_factor", share, nullable=share == 1))
    if dims % 2 or not 0 < dims <= head_dim:
        raise settings.error(f"RoPE can't rotate {dims} of a head's {head_dim} channels")
    if kind == "proportional":
        # The pairs span the whole head, and the slowest ones stand still.
        frequencies = _frequencies(settings, head_dim) / settings.number("factor", 1.0)
        frequencies[dims // 2 :] = 0
        return Rope(tuple(frequencies.tolist()))
    if kind not in _SCALINGS:
        raise settings.error(f"RoPE scaling of type {kind!r} is not supported, only {', '.join(_SCALINGS)}")
    frequencies, gain = _SCALINGS[kind](_frequencies(settings, dims), settings)
    return Rope(tuple(frequencies.tolist()), gain)


def _theta(settings: ConfigFile) -> float:
    return settings.number("rope_theta", 10_000.0)


def _frequencies(settings: ConfigFile, dims: int) -> Tensor:
    # In float32, as the models were trained: at far positions a more exact frequency gives a different angle.
    return 1.0 / _theta(settings) ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)


def _trained_length(settings: ConfigFile) -> int:
    key = "original_max_position_embeddings"
    return settings.whole(key if key in settings else "max_position_embeddings")


def _llama3(frequencies: Tensor, settings: ConfigFile) -> tuple[Tensor, float]:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = frequencies * _trained_length(settings) / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns > high).float()
    return torch.lerp(frequencies / settings.number("factor"), frequencies, kept), 1.0


def _yarn(frequencies: Tensor, settings: ConfigFile) -> tuple[Tensor, float]:
    pairs, length = len(frequencies), _trained_length(settings)
    number = functools.partial(settings.number, nullable=True)  # as transformers reads them
    factor = number("factor", settings.whole("max_position_embeddings", length, nullable=True) / length)

    def pair_with(turns: float) -> float:
        """Which pair makes this many turns over the trained length."""
        return pairs * math.log(length / (2 * math.pi * turns), _theta(settings))

    def gain_for(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_with(number("beta_fast", 32)), pair_with(number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    gain = gain_for(1)
    weights = settings.pick(own="mscale", all="mscale_all_dim")
    if weights.get("own") and weights.get("all"):
        gain = gain_for(number("mscale")) / gain_for(number("mscale_all_dim"))
    return torch.lerp(frequencies, frequencies / factor, slowed), number("attention_factor", gain)


_SCALINGS: dict[str, Callable[[Tensor, ConfigFile], tuple[Tensor, float]]] = {
    "default": lambda frequencies, settings: (frequencies, 1.0),
    "linear": lambda frequencies, settings: (frequencies / settings.number("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
