"""From prompts to token ids."""

import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from diffulex.contract.errors import UsageError

Prompt = str | Sequence[int | str | None]
"""Text or token ids. Among the ids, None is a hole to fill, and then text may stand between them too."""


def encode_prompt(tokenizer: Any, prompt: Prompt, vocab_size: int) -> list[int]:
    ids: list[Any]
    if isinstance(prompt, str):
        # An empty string would pass as a lone BOS with some tokenizers.
        ids = encode_text(tokenizer, prompt, add_special_tokens=True) if prompt else []
    elif isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
        ids = list(prompt)
    else:
        hint = " Messages go to `chat`." * isinstance(prompt, Mapping)
        hint += " A prompt with holes is a list of its own, as in [['a', None, 'b']]." * (prompt is None)
        raise UsageError(f"A prompt must be a string or a list of token ids, not {type(prompt).__name__}.{hint}")
    if not ids:
        raise UsageError("The prompt is empty.")
    for token in ids:
        whole = type(token) is int or (isinstance(token, numbers.Integral) and not isinstance(token, bool))
        if not whole or not 0 <= token < vocab_size:
            raise UsageError(f"The prompt holds {token!r}, which is not a token id from 0 to {vocab_size - 1}.")
    return list(map(int, ids))


def encode_gapped(tokenizer: Any, prompt: Prompt, vocab_size: int) -> list[int | None]:
    """`encode_prompt` for a prompt that may have holes. With text in it, it gets the tokenizer's special tokens."""
    if isinstance(prompt, str | bytes) or not isinstance(prompt, Sequence) or not any(part is None for part in prompt):
        return list(encode_prompt(tokenizer, prompt, vocab_size))
    ids: list[int | None] = []
    for part in prompt:
        if isinstance(part, str):
            ids += encode_text(tokenizer, part, add_special_tokens=False)
        else:
            ids += [None] if part is None else encode_prompt(tokenizer, [part], vocab_size)
    before, after = _frame(tokenizer) if any(isinstance(part, str) for part in prompt) else ([], [])
    return [*before, *ids, *after]


def with_suffix(tokenizer: Any, ids: Sequence[int | None], gap: int, suffix: str) -> list[int | None]:
    """The prompt, a gap, and the suffix. What the tokenizer closes a text with moves to the very end."""
    if None in ids:
        raise UsageError("A prompt with holes takes no suffix. Put that text after the last hole.")
    closing = _frame(tokenizer)[1]
    end = len(ids) - len(closing) if [*ids[len(ids) - len(closing) :]] == closing else len(ids)
    return [*ids[:end], *[None] * gap, *encode_text(tokenizer, suffix, add_special_tokens=False), *ids[end:]]


def text_around(gapped: Sequence[int | None], decode: Callable[[list[int]], str]) -> dict[int, str]:
    """The given text of a prompt with holes, by the number of holes that come before it."""
    texts, holes = {}, 0
    for is_gap, run in itertools.groupby(gapped, key=lambda token: token is None):
        if is_gap:
            holes += len(list(run))
        else:
            texts[holes] = decode([token for token in run if token is not None])
    return texts


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    probe = tokenizer.backend_tokenizer.encode("a")
    own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids, [])


def encode_text(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"The prompt is not valid Unicode: {error.reason}, at character {error.start}.") from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def with_bos(tokenizer: Any, ids: list[Any], *, if_missing: bool, extra: bool) -> list[Any]:
    """`if_missing` adds a BOS unless the ids start with it or the tokenizer has none. `extra` adds one regardless."""
    bos = tokenizer.bos_token_id
    if bos is None and extra:
        raise UsageError("extra_bos_token is set, and the tokenizer has no BOS token.")
    return [bos] * (extra + (if_missing and bos is not None and ids[:1] != [bos])) + ids
