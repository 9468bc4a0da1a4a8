"""What a strategy or a sampler may know of the model."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """`Sequence.model`. It is known before any weight is read."""

    name: str
    """The Hub id or folder, as the user gave it."""
    family: str
    """The family's name, as the option `model_name` takes it."""
    alignment: Literal["shift", "no_shift"]
    """Names the sampler: position p is predicted by row p - 1, or by row p."""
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
