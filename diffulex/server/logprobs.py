"""An answer's tokens and their log-probabilities, in OpenAI's shapes and with vLLM's additions."""

import codecs
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from diffulex.contract.options import Option
from diffulex.contract.sequence import Sample
from diffulex.server.body import Body
from diffulex.server.call import Snapshot
from diffulex.server.echo import Echo
from diffulex.server.encoding import Encoder
from diffulex.server.errors import invalid
from diffulex.server.responses import Json

_MOST = 20
_LOWEST = -9999.0
"""OpenAI's value for a token whose log-probability isn't given. JSON has no NaN and no infinity."""

LOGPROBS = Option("logprobs", int, None, True, (), "Give each token's log-probability, and this many best.", 0, _MOST)
CHAT_LOGPROBS = Option("logprobs", bool, False, False, (), "Give each token's log-probability.")
TOP_LOGPROBS = Option("top_logprobs", int, 0, False, (), "With logprobs, list this many best tokens.", 0, _MOST)
RETURN_IDS = Option("return_token_ids", bool, False, False, (), "Give the ids of the prompt and of the answer.")
TOKENS_AS_IDS = Option("return_tokens_as_token_ids", bool, False, False, (), "Name tokens as token_id:123.")
SKIP_SPECIAL_TOKENS = Option("skip_special_tokens", bool, False, False, (), "Leave special tokens out of the text.")
STREAM_OPTIONS = ("include_usage", "continuous_usage_stats")


@dataclass(frozen=True)
class Asked:
    """What a request wants in its answers, beside their text."""

    is_chat: bool
    logprobs: int | None
    """As in `SamplingParams`."""
    ids: bool
    tokens_as_ids: bool
    skips_special_tokens: bool
    stream_options: set[str]

    @classmethod
    def of(cls, body: Body, is_chat: bool) -> Self:
        if is_chat:
            is_on, best = body.take_option(CHAT_LOGPROBS), body.take_option(TOP_LOGPROBS)
            if best and not is_on:
                raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
            count = best if is_on else None
        else:  # false is left to the fields that ask for nothing
            count = None if body.left.get("logprobs") is False else body.take_option(LOGPROBS)
        ids, as_ids, skips = map(body.take_option, (RETURN_IDS, TOKENS_AS_IDS, SKIP_SPECIAL_TOKENS))
        return cls(is_chat, count, ids, as_ids, skips, _stream_options(body.take("stream_options")))


def _stream_options(options: Any) -> set[str]:
    """Those that are on."""
    if options is None:
        return set()
    if not isinstance(options, dict):
        raise invalid("stream_options", "stream_options must be an object.")
    for name, value in options.items():
        if value not in (None, False) and (name not in STREAM_OPTIONS or value is not True):
            raise invalid("stream_options", f"stream_options.{name} = {value!r} is not supported.")
    return {name for name, value in options.items() if value}


class TokenFields:
    """The fields about the tokens of one answer. Each call covers those that came since the last."""

    def __init__(self, asked: Asked, encoder: Encoder, echo: Echo) -> None:
        self._asked, self._encoder, self._echo = asked, encoder, echo
        self._given = self._offset = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, snapshot: Snapshot) -> Json:
        fields: Json = {}
        start, self._given = self._given, len(snapshot.completion_ids)
        if self._asked.ids:
            fields["token_ids"] = snapshot.completion_ids[start:]
        if self._asked.logprobs is not None:
            samples = (snapshot.samples or ())[start:]
            fields["logprobs"] = self._for_chat(samples) if self._asked.is_chat else self._for_text(samples)
            fields["step_map"] = [sample.step for sample in (*self._echo.samples, *samples)]
        self._echo = Echo()
        return fields

    def has_news(self, snapshot: Snapshot) -> bool:
        return (self._asked.ids or self._asked.logprobs is not None) and len(snapshot.completion_ids) > self._given

    def _for_chat(self, samples: Sequence[Sample]) -> Json:
        spelling = functools.cache(
            lambda token: {"token": self._name(token), "bytes": [*self._encoder.bytes_of(token)]}
        )

        def entry(token: int, logprob: float) -> Json:
            return spelling(token) | {"logprob": _finite(logprob)}

        content = [
            entry(each.token, each.logprob) | {"top_logprobs": [entry(*best) for best in each.top_logprobs.items()]}
            for each in samples
        ]
        return {"content": content, "refusal": None}

    def _for_text(self, own: Sequence[Sample]) -> Json:
        echo, offsets = self._echo, []
        if echo.samples:
            offsets += echo.offsets or [self._advance(each.token, skips=False) for each in echo.samples]
            self._offset = len(echo.text)
            self._characters.reset()
        offsets += [self._advance(each.token, self._asked.skips_special_tokens) for each in own]
        samples = [*echo.samples, *own]
        scored, nulls = samples[bool(echo.samples) :], [None] * bool(echo.samples)  # nothing predicts a first token
        listed = (each.top_logprobs | {each.token: each.logprob} for each in scored)  # OpenAI lists the token's own
        best = [{self._name(token): _finite(value) for token, value in each.items()} for each in listed]
        return {
            "tokens": [self._name(each.token) for each in samples],
            "token_logprobs": [*nulls, *(_finite(each.logprob) for each in scored)],
            "top_logprobs": [*nulls, *best],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        if self._asked.tokens_as_ids:
            return f"token_id:{token}"
        spelt = self._encoder.bytes_of(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:  # it is part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)

    def _advance(self, token: int, skips: bool) -> int:
        """Gives where the token starts in the answer's text."""
        spelt = self._encoder.bytes_of(token)
        if spelt and spelt[0] & 0xC0 != 0x80:  # it continues no character, so an unfinished one ends before it
            self._offset += len(self._characters.decode(b"", final=True))
        start, text = self._offset, self._characters.decode(spelt)
        self._offset += len(self._encoder.without_special_tokens(text, ended=True) if skips else text)
        return start


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
