"""Which ids are the mask, and which end a text."""

from typing import TYPE_CHECKING

from diffulex.contract.errors import UsageError, warn
from diffulex.models.config_file import ConfigFile
from diffulex.models.family import Family

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def resolve_mask(
    explicit: int | None, config: ConfigFile, tokenizer: "PreTrainedTokenizerFast", family: Family, vocab_size: int
) -> tuple[int | None, str]:
    """The mask id, and where it came from. None if no source has one."""
    spellings = [token for token in (tokenizer.mask_token, family.mask_token) if token]
    ranked = {
        "the mask_token_id option": explicit,
        "config.json": config.whole("mask_token_id", low=0) if "mask_token_id" in config else None,
        "the tokenizer": next(iter(_ids(tokenizer, spellings)), None),
    }
    stated = {origin: value for origin, value in ranked.items() if value is not None}
    if not stated:
        # The default is for the published vocabulary, and says nothing about a smaller one.
        if family.mask_token_id is not None and family.mask_token_id < vocab_size:
            return family.mask_token_id, f"the default of {family.name}"
        return None, "no source"
    origin, mask = next(iter(stated.items()))
    if mask >= vocab_size:
        raise UsageError(f"The mask id {mask}, from {origin}, is outside the model's vocabulary of {vocab_size} ids.")
    if others := [f"{other} says {value}" for other, value in stated.items() if value != mask]:
        warn(f"Using the mask id {mask}, from {origin}, although {' and '.join(others)}.")
    return mask, origin


def resolve_stops(
    config: ConfigFile, generation: ConfigFile, tokenizer: "PreTrainedTokenizerFast", family: Family
) -> frozenset[int]:
    """Every id that any source calls an end, since a chat model's end of turn is often in only one."""
    files = (config, config.section("text_config"), generation)
    spellings = [token for token in (tokenizer.eos_token, *family.stop_tokens) if token]
    return frozenset(_ids(tokenizer, spellings)).union(*(file.indices("eos_token_id") for file in files))


def _ids(tokenizer: "PreTrainedTokenizerFast", tokens: list[str]) -> list[int]:
    # The backend gives None for an unknown token, where the wrapper would give the id of <unk>.
    return [found for token in tokens if (found := tokenizer.backend_tokenizer.token_to_id(token)) is not None]
