"""The /v1 routes, in OpenAI's format."""

import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.responses import Response

from diffulex.contract.options import Option, options_of
from diffulex.contract.params import SamplingParams
from diffulex.server.body import MODEL, Body
from diffulex.server.call import Call, Snapshot
from diffulex.server.errors import invalid
from diffulex.server.logprobs import Asked, TokenFields
from diffulex.server.responses import Json, dumps, event_stream, json_in_parts, json_response
from diffulex.server.service import Order, Service
from diffulex.text.chat import ChatOptions

N = options_of(SamplingParams)["n"]
MAX_COMPLETION_TOKENS = Option("max_completion_tokens", int, None, True, (), "The same as max_tokens.", low=1)
SKIP_SPECIAL_TOKENS = Option("skip_special_tokens", bool, False, False, (), "Leave special tokens out of the text.")
REASONING_EFFORT = Option("reasoning_effort", str, None, True, (), "Sets the template's variable of this name.")
STREAM_OPTIONS = ("include_usage", "continuous_usage_stats")
LABELS = ("metadata", "prompt_cache_key", "prompt_cache_retention", "request_id", "safety_identifier", "session_id")
"""Fields for a provider's logs and routing. No value of them bears on an answer."""
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("auto", "none"),
    "functions": ([],),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "presence_penalty": (0,),
    "priority": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (True,),
    "stop_token_ids": ([],),
    "store": (False,),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
}
"""Fields that are not supported, each with the values that ask for nothing. Clients send those unasked."""
_ENTRY_BYTES = 40
"""Roughly what a listed token takes in an answer."""

Show = Callable[[Snapshot], str]


@dataclass(frozen=True)
class _Format:
    """How completions and chat completions differ."""

    prefix: str
    whole: str
    chunk: str
    as_answer: Callable[[str], Json]
    as_piece: Callable[[str, bool], Json]
    """From the new text, and whether it is its answer's first piece."""


_TEXT = _Format(
    "cmpl", "text_completion", "text_completion", lambda text: {"text": text}, lambda text, _: {"text": text}
)
CHAT = _Format(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    lambda text: {"message": {"role": "assistant", "content": text}},
    lambda text, first: {
        "delta": {"role": "assistant", "content": text} if first else {"content": text} if text else {}
    },
)


def models(service: Service) -> list[Json]:
    service.require_ready()
    model = {"id": service.model_name, "object": "model", "created": service.started, "owned_by": "diffulex"}
    config = service.encoder.config
    # vLLM's additions. Its benchmark loads the tokenizer from `root`.
    extra = {"root": config.model.name, "max_model_len": config.max_model_len}
    adapters = [{"id": name, "parent": service.model_name} for name in service.adapters]
    return [model | extra | each for each in ({}, *adapters)]


async def completions(body: Body, service: Service) -> Response:
    prompt, delivery = body.take_bulk("prompt"), body.delivery()
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    _merge_lengths(body)
    order = body.prompt_order(prompt if several else [prompt], delivery, body.take_option(N))
    return await _answer(body, service, order, delivery.stream, _TEXT)


async def chat_completions(body: Body, service: Service) -> Response:
    delivery = body.delivery()
    _merge_lengths(body)
    order = body.chat_order(body.take_bulk("messages"), chat_options(body), delivery, body.take_option(N))
    return await _answer(body, service, order, delivery.stream, CHAT)


def chat_options(body: Body) -> ChatOptions:
    """With OpenAI's own fields, which bear on the prompt too."""
    options = body.chat_options()
    if (effort := body.take_option(REASONING_EFFORT)) is not None:
        variables = {REASONING_EFFORT.name: effort, **(options.chat_template_kwargs or {})}
        if variables[REASONING_EFFORT.name] != effort:
            raise invalid("reasoning_effort", "reasoning_effort and chat_template_kwargs disagree. Send one.")
        options = dataclasses.replace(options, chat_template_kwargs=variables)
    if options.tools and body.left.get("tool_choice") != "none" and body.left.get("parallel_tool_calls") is False:
        raise invalid("parallel_tool_calls", "parallel_tool_calls cannot be false with tools: nothing limits calls.")
    return options


def check_rest(body: Body) -> None:
    body.take_option(MODEL)
    for name in LABELS:
        body.take_bulk(name)
    body.refuse_rest(NEUTRAL)


def head(service: Service, call: Call, form: _Format, kind: str) -> Json:
    model = call.params[0].adapter or service.model_name
    return {"id": f"{form.prefix}-{call.id}", "object": kind, "created": int(time.time()), "model": model}


def usage(endings: list[Snapshot], copies: int = 1) -> Json:
    """A prompt counts once, however many answers it gets."""
    prompt_tokens = sum(ending.prompt_tokens for ending in endings[::copies])
    completion_tokens = sum(len(ending.token_ids) for ending in endings)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(ending.cached_tokens for ending in endings[::copies])},
        "nfe": sum(ending.nfe for ending in endings),
        "steps": sum(ending.steps for ending in endings),
    }


def _merge_lengths(body: Body) -> None:
    length = body.take_option(MAX_COMPLETION_TOKENS)
    if length is not None and body.left.setdefault("max_tokens", length) not in (length, str(length)):
        raise invalid("max_completion_tokens", "max_completion_tokens and max_tokens disagree. Send one.")


async def _answer(body: Body, service: Service, order: Order, stream: bool, form: _Format) -> Response:
    wanted, skips = _stream_options(body.take("stream_options")), body.take_option(SKIP_SPECIAL_TOKENS)
    asked = Asked.of(body, is_chat=form is CHAT)
    check_rest(body)
    if asked.logprobs is not None:
        params = [dataclasses.replace(each, logprobs=asked.logprobs) for each in order.params]
        order = dataclasses.replace(order, params=params)
    tokens = [TokenFields(asked, service.encoder, skips) for _ in order.params]

    def show(snapshot: Snapshot) -> str:
        ended = snapshot.finish_reason is not None
        return service.encoder.without_special_tokens(snapshot.text, ended) if skips else snapshot.text

    call = await service.start(order, "text" if stream else "ending")
    answer = head(service, call, form, form.chunk if stream else form.whole)
    # Where vLLM puts them: a chat has one prompt, and a completion one for each choice.
    prompt_ids = [{"prompt_token_ids": prompt} if asked.ids else {} for prompt in call.prompts]
    if stream:
        return event_stream(_chunks(call, answer, form, show, tokens, prompt_ids, wanted))
    endings = await call.endings()
    answer |= {"usage": usage(endings, call.copies)} | (prompt_ids[0] if form is CHAT else {})

    def choice(index: int) -> Json:
        fields = tokens[index].take(ending := endings[index]) | ({} if form is CHAT else prompt_ids[index])
        return _choice(index, form.as_answer(show(ending)), ending) | fields

    if asked.logprobs is None:
        return json_response(answer | {"choices": [choice(index) for index in range(len(endings))]})
    # As JSON they take many times their room, and long enough to hold up the event loop.
    size = _ENTRY_BYTES * (asked.logprobs + 1) * max(len(ending.completion_ids) for ending in endings)
    texts = (
        await service.off_loop(partial(lambda at: dumps(choice(at)), index), size) for index in range(len(endings))
    )
    return json_in_parts(answer, "choices", texts)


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


async def _chunks(
    call: Call, head: Json, form: _Format, show: Show, tokens: list[TokenFields], firsts: list[Json], wanted: set[str]
) -> AsyncIterator[Json]:
    """`firsts` are the fields that only an answer's first chunk has."""

    def chunk(choice: Json, snapshot: Snapshot) -> Json:
        first, firsts[choice["index"]] = firsts[choice["index"]], {}
        # As in vLLM, a running usage is of this chunk's answer alone.
        tail = {"usage": usage([snapshot]) if "continuous_usage_stats" in wanted else None} if wanted else {}
        return head | tail | ({"choices": [choice], **first} if form is CHAT else {"choices": [choice | first]})

    # OpenAI's client needs the answers of a chat to open in order, and counts the tokens of an opening twice.
    for index, prompt in enumerate(call.prompts if form is CHAT else ()):
        yield chunk(_choice(index, form.as_piece("", True), Snapshot()), Snapshot(len(prompt)))
    sent = [0] * len(tokens)
    async for index, snapshot in call.updates():
        text = show(snapshot)
        if (piece := text[sent[index] :]) or tokens[index].has_news(snapshot):
            yield chunk(
                _choice(index, form.as_piece(piece, False), Snapshot()) | tokens[index].take(snapshot), snapshot
            )
            sent[index] = len(text)
        if snapshot.finish_reason is not None:
            yield chunk(_choice(index, form.as_piece("", False), snapshot), snapshot)
    if "include_usage" in wanted:
        yield head | {"choices": [], "usage": usage(call.latest, call.copies)}


def _choice(index: int, content: Json, ending: Snapshot) -> Json:
    """OpenAI tells only an answer that ended from one that was cut off. `stop_reason` is the engine's own word."""
    reason = ending.finish_reason
    finish = None if reason is None else "stop" if reason in ("eos", "stop") else "length"
    return {"index": index, **content, "logprobs": None, "finish_reason": finish, "stop_reason": reason}
