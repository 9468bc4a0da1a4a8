"""The bytes that tokens stand for. A token may be part of a character."""

import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
"""How byte-level tokenizers spell bytes in their vocabularies."""


def bytes_of(tokenizer: Any, tokens: Sequence[int], is_first: bool = False) -> list[bytes]:
    """By default in the middle of a text, since some tokenizers drop a first token's space."""
    backend = tokenizer.backend_tokenizer
    lead = [] if is_first else backend.encode("a", add_special_tokens=False).ids
    before, spelt = backend.decode(lead, skip_special_tokens=False), []
    for token in tokens:
        text = backend.decode([*lead, token], skip_special_tokens=False).removeprefix(before)
        piece = backend.id_to_token(token) if "\ufffd" in text else ""
        if fallback := re.fullmatch("<0x(..)>", piece):
            spelt.append(bytes.fromhex(fallback[1]))
        elif piece and _BYTE_OF.keys() >= set(piece):
            spelt.append(bytes(map(_BYTE_OF.__getitem__, piece)))
        else:
            spelt.append(text.encode())
    return spelt
