"""What a strategy or a sampler may know of the model."""

from dataclasses import dataclass
from typing import Literal

Need = Literal["full", "causal", "mask", "positions", "soft", "stale"]
"""What a strategy may ask of a model that runs as a torch module.

These are full attention, causal attention, any other mask, position ids, soft inputs and a stale cache.
"""


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """`Sequence.model`. It is known before any weight is read."""

    name: str
    """The Hub id or folder, as the user gave it."""
    family: str
    """The family's name, as the option `model_name` takes it."""
    alignment: Literal["shift", "no_shift"]
    """Position p is predicted by row p - 1, or by row p."""
    self_conditioned: bool
    """Soft inputs are a self-conditioning signal on top of a row's token, and there is no mask."""
    hidden_size: int
    """The length of an input embedding."""
    vocab_size: int
    """Rows of the embedding and the head."""
    num_tokens: int
    """Ids from here on are beyond the tokenizer, and never candidates. At most `vocab_size`."""
    mask_token_id: int | None
    """None if the model has no mask."""
    stop_ids: frozenset[int]
    """The ids that count as an EOS."""
    max_positions: int
    """The longest sequence that the checkpoint allows."""
    also_shifted: bool = False
    """Its masks are read in place, but under causal attention its rows predict the next position."""
    has_draft_adapter: bool = False
    """The engine's own adapter is only for drafts. It is off unless the strategy has `drafts_with_adapter`."""
    routing_block: int = 1
    """Blocks of this many positions, counted from 0, choose their experts together. A forward holds whole ones."""
    stop_texts: tuple[str, ...] = ()
    """Strings that end a text as a request's `stop` does."""
    offers: frozenset[Need] | None = None
    """What a torch module can do. None for our own decoder, which can do it all."""

    def lacks(self, needs: "set[Need]") -> str:
        """Those of the needs that it can't meet, in words."""
        missing = set() if self.offers is None else needs - self.offers
        return " and ".join(_NEEDS[need] for need in _NEEDS if need in missing)


_NEEDS = {
    "full": "full attention",
    "causal": "causal attention",
    "mask": "an attention mask of its own",
    "positions": "position ids",
    "soft": "soft inputs",
    "stale": "a stale K/V cache",
}
