"""Rotary position embeddings: from a config's settings to frequencies."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from diffulex.models.config_file import ConfigFile

_TRAINED, _STATED = "original_max_position_embeddings", "max_position_embeddings"
_SCALINGS = {
    "linear": (),
    "dynamic": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
    "proportional": (),
}
"""transformers computes these. Each has the keys that it reads besides `factor`."""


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
    reach: int | None = None
    """The longest text, where scaling makes it another than the config states."""


def read_rope(config: ConfigFile, head_dim: int, *, share: float = 1.0) -> Rope:
    """Read `rope_theta` with `rope_scaling`, or the `rope_parameters` that transformers 5 writes in their place."""
    # A user who adds `rope_scaling` to a file from transformers 5 leaves the theta in `rope_parameters`.
    sections = [config.section("rope_parameters"), config.section("rope_scaling")]
    nested = sections["rope_scaling" in config]
    if any(isinstance(value, dict) for value in nested.values.values()):
        raise nested.error("RoPE settings that differ by layer are not supported for this family")
    outer = ("rope_theta", "partial_rotary_factor", _STATED, _TRAINED)
    merged = {key: config.values[key] for key in outer if key in config.values}
    for section in sections:
        merged |= {key: value for key, value in section.values.items() if value is not None or key not in merged}
    merged |= config.pick(**{_TRAINED: _TRAINED})  # the one key whose outer value wins
    if "type" in nested or "factor" in nested:
        merged["rope_type"] = nested.text("type" if "type" in nested and "rope_type" not in nested else "rope_type")
    settings = ConfigFile(merged, config.origin)
    rope = rope_from(settings, head_dim, share)
    config.read.update(outer)
    for section in sections:
        section.read.update(settings.read, ["type", _TRAINED])
    return rope


def rope_from(settings: ConfigFile, head_dim: int, share: float = 1.0) -> Rope:
    """`settings` is one flat `rope_parameters` object."""
    kind, theta = settings.text("rope_type", "default"), settings.number("rope_theta", 10_000.0)
    share = settings.number("partial_rotary_factor", share, nullable=share == 1)
    if (dims := int(head_dim * share)) % 2 or not 0 < dims <= head_dim:
        raise settings.error(f"RoPE can't rotate {dims} of a head's {head_dim} channels")
    if kind == "default":
        # In float32, as the models were trained: at far positions a more exact frequency gives a different angle.
        return Rope(tuple((1.0 / theta ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)).tolist()))
    if kind not in _SCALINGS:
        raise settings.error(f"RoPE scaling of type {kind!r} is not supported, only {', '.join(_SCALINGS)}")
    return _scaled(settings, kind, head_dim, rope_theta=theta, partial_rotary_factor=share)


def _scaled(settings: ConfigFile, kind: str, head_dim: int, **known: float) -> Rope:
    from transformers import ROPE_INIT_FUNCTIONS, PreTrainedConfig

    needs_length = kind == "dynamic" or (kind not in ("linear", "proportional") and _TRAINED not in settings)
    stated = settings.whole(_STATED) if needs_length else settings.whole(_STATED, 0, nullable=True)
    trained = settings.whole(_TRAINED, stated, nullable=True)
    implied = 1.0 if kind == "proportional" else stated / trained if trained and kind in ("yarn", "longrope") else None
    factor = settings.number("factor", implied, nullable=True) if implied else settings.number("factor")
    given = settings.pick(**{key: key for key in _SCALINGS[kind]})
    stock = PreTrainedConfig()
    stock.update({"head_dim": head_dim, "hidden_size": head_dim, "num_attention_heads": 1, _STATED: stated})
    stock.rope_parameters = {"rope_type": kind, "factor": factor, _TRAINED: trained, **known, **given}
    try:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](stock)
    except (KeyError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise settings.error(f"transformers can't compute RoPE of type {kind!r} from {given}: {error!r}") from None
    # Past these lengths, dynamic scaling and LongRoPE turn every earlier position anew, which no cache could follow.
    longer = max(stated, int(trained * factor))
    reach = {"linear": longer, "yarn": longer, "dynamic": stated, "longrope": trained}.get(kind)
    return Rope(tuple(frequencies.tolist()), float(gain), reach=reach or None)
