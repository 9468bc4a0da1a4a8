"""The automata of one tokenizer's requests. Any thread may ask for one."""

import functools
import json
import threading
import weakref
from collections.abc import Callable
from typing import Any

from diffulex.contract.errors import UsageError
from diffulex.contract.facts import ModelFacts
from diffulex.contract.params import SamplingParams
from diffulex.text.automaton import Automaton, Spellings
from diffulex.text.capped import capped
from diffulex.text.patterns import compile_pattern
from diffulex.text.spelling import bytes_of

_KEPT = 32
_compilers: "weakref.WeakKeyDictionary[Any, Callable[..., Automaton | str]]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def automaton_of(tokenizer: Any, model: ModelFacts, params: SamplingParams, has_holes: bool) -> Automaton:
    """That of `structured_outputs`, over the tokens that the request's controls leave."""
    with _lock:
        if tokenizer not in _compilers:
            _compilers[tokenizer] = _compiler(tokenizer, model.num_tokens)
    banned = {token for token, bias in (params.logit_bias or {}).items() if bias == -float("inf")}
    found = _compilers[tokenizer](
        json.dumps(params.structured_outputs),
        frozenset(params.allowed_token_ids or ()),
        frozenset({*banned, model.mask_token_id}),
        params.stop_ids(model, has_holes),
    )
    if isinstance(found, str):
        raise UsageError(found, field="structured_outputs")
    return found


def _compiler(tokenizer: Any, count: int) -> Callable[..., Automaton | str]:
    spellings = Spellings(bytes_of(tokenizer, range(count), is_first=True), bytes_of(tokenizer, range(count)))
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special and token < count]

    @functools.lru_cache(_KEPT)
    def compiled(
        pattern: str, allowed: frozenset[int], banned: frozenset[int | None], ends: frozenset[int]
    ) -> Automaton | str:
        unusable = {token for token in range(count) if token in banned or (allowed and token not in allowed)}
        usable_ends = {token for token in ends if token < count} - unusable
        try:
            return capped(compile_pattern, pattern, spellings, special, unusable, usable_ends)
        except UsageError as error:  # remembered too, since it may have taken long
            return str(error)

    return compiled
