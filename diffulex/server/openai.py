"""The /v1 routes, in OpenAI's format."""

import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from diffulex.contract.options import Option, options_of
from diffulex.contract.params import SamplingParams
from diffulex.server.body import MODEL, Body
from diffulex.server.call import Call, Snapshot
from diffulex.server.errors import invalid
from diffulex.server.logprobs import Asked, TokenFields
from diffulex.server.responses import Json, event_stream, json_response, new_id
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


def models(service: Service) -> Response:
    service.require_ready()
    model = {"id": service.model_name, "object": "model", "created": service.started, "owned_by": "diffulex"}
    config = service.encoder.config
    # vLLM's additions. Its benchmark loads the tokenizer from `root`.
    extra = {"root": config.model.name, "max_model_len": config.max_model_len}
    adapters = [{"id": name, "parent": service.model_name} for name in service.adapters]
    return json_response({"object": "list", "data": [model | extra | each for each in ({}, *adapters)]})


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
    if body.left.get("tool_choice") == "none":  # nothing constrains the output, so the model must not hear of them
        return dataclasses.replace(options, tools=None)
    if options.tools and body.left.get("parallel_tool_calls") is False:
        raise invalid("parallel_tool_calls", "parallel_tool_calls cannot be false with tools: nothing limits calls.")
    return options


def check_rest(body: Body) -> None:
    body.take_option(MODEL)
    for name in LABELS:
        body.take_bulk(name)
    body.refuse_rest(NEUTRAL)


def head(service: Service, call: Call, form: _Format, kind: str) -> Json:
    model = call.params[0].adapter or service.model_name
    return {"id": new_id(form.prefix), "object": kind, "created": int(time.time()), "model": model}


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
    if stream:
        chunks = _chunks(call, head(service, call, form, form.chunk), form, show, tokens, order.copies, wanted)
        return event_stream(_with_prompt_ids(chunks, call, form) if asked.ids else chunks)
    endings = await call.endings()

    def whole() -> Response:
        choices = [
            _choice(index, form.as_answer(show(ending)), ending) | tokens[index].take(ending)
            for index, ending in enumerate(endings)
        ]
        answer = head(service, call, form, form.whole) | {"choices": choices, "usage": usage(endings, order.copies)}
        if asked.ids:
            _add_prompt_ids(answer, choices, call, form)
        return json_response(answer)

    if asked.logprobs is None:
        return whole()
    entries = (asked.logprobs + 1) * sum(len(ending.samples) for ending in endings)
    return await service.off_loop(whole, entries * _ENTRY_BYTES)


def _add_prompt_ids(answer: Json, choices: list[Json], call: Call, form: _Format) -> None:
    """Where vLLM puts them: a chat has one prompt, and a completion one for each choice."""
    for choice in choices:
        (answer if form is CHAT else choice)["prompt_token_ids"] = call.prompts[choice["index"]]


async def _with_prompt_ids(chunks: AsyncIterator[Json], call: Call, form: _Format) -> AsyncIterator[Json]:
    """In the first chunk of each answer."""
    started: set[int] = set()
    async for chunk in chunks:
        _add_prompt_ids(chunk, [choice for choice in chunk["choices"] if choice["index"] not in started], call, form)
        started.update(choice["index"] for choice in chunk["choices"])
        yield chunk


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
    call: Call, head: Json, form: _Format, show: Show, tokens: list[TokenFields], copies: int, wanted: set[str]
) -> AsyncIterator[Json]:
    sent: dict[int, int] = {}
    tail: Json = {"usage": None} if wanted else {}
    async for index, snapshot in call.updates():
        text, ended = show(snapshot), snapshot.finish_reason is not None
        if "continuous_usage_stats" in wanted:  # as in vLLM, of this chunk's answer alone
            tail = {"usage": usage([snapshot])}
        if (piece := text[sent.get(index, 0) :]) or (ended and index not in sent) or tokens[index].has_news(snapshot):
            choice = _choice(index, form.as_piece(piece, index not in sent), Snapshot()) | tokens[index].take(snapshot)
            yield head | {"choices": [choice]} | tail
            sent[index] = len(text)
        if ended:
            yield head | {"choices": [_choice(index, form.as_piece("", False), snapshot)]} | tail
    if "include_usage" in wanted:
        yield head | {"choices": [], "usage": usage(call.latest, copies)}


def _choice(index: int, content: Json, ending: Snapshot) -> Json:
    """OpenAI tells only an answer that ended from one that was cut off. `stop_reason` is the engine's own word."""
    reason = ending.finish_reason
    finish = None if reason is None else "stop" if reason in ("eos", "stop") else "length"
    return {"index": index, **content, "logprobs": None, "finish_reason": finish, "stop_reason": reason}
