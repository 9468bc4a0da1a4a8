"""The /v1 routes, in OpenAI's format."""

import dataclasses
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from starlette.responses import Response

from diffulex.contract.options import Option, options_of
from diffulex.contract.params import SamplingParams
from diffulex.server import echo
from diffulex.server.body import ADD_SPECIAL_TOKENS, MODEL, Body
from diffulex.server.call import Call, Snapshot, Watch
from diffulex.server.choices import Choice
from diffulex.server.echo import Echo
from diffulex.server.errors import invalid
from diffulex.server.logprobs import Asked, TokenFields
from diffulex.server.responses import Json, dumps, event_stream, json_in_parts, json_response
from diffulex.server.service import Service
from diffulex.text.chat import ChatOptions
from diffulex.text.replies import ReplyFormat

CHAT, CHAT_CHUNK = "chat.completion", "chat.completion.chunk"
N = options_of(SamplingParams)["n"]
MAX_COMPLETION_TOKENS = Option("max_completion_tokens", int, None, True, (), "The same as max_tokens.", low=1)
REASONING_EFFORT = Option("reasoning_effort", str, None, True, (), "Sets the template's variable of this name.")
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
    "logprobs": (False,),
    "min_p": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "presence_penalty": (0,),
    "priority": (0,),
    "repetition_penalty": (1,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (True,),
    "store": (False,),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
}
"""Fields that are not supported, each with the values that ask for nothing. Clients send those unasked."""
_ENTRY_BYTES = 40
"""Roughly what a listed token takes in an answer."""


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
    body.read_response_format()
    prompts, special = prompt if several else [prompt], body.left.get(ADD_SPECIAL_TOKENS.name)
    asked, echoes = Asked.of(body, is_chat=False), body.take_option(echo.ECHO)
    if echoes and asked.logprobs is not None:
        echo.require_scores(service)
    watch: Watch = "text" if delivery.stream else "ending"
    if only_echoes := echoes and body.left.get("max_tokens") == 0:
        body.left["max_tokens"] = 1  # the engine checks and counts the prompt, and its token is not shown
    order = body.prompt_order(prompts, delivery, body.take_option(N), asked.logprobs)
    check_rest(body)
    call = await service.start(dataclasses.replace(order, hides_answers=only_echoes), watch)
    before = [Echo()] * len(prompts)
    if echoes:
        before = await echo.echoes(service, order, call, prompts, special is None or ADD_SPECIAL_TOKENS.parse(special))
    return await _answer(service, call, asked, None, before)


async def chat_completions(body: Body, service: Service) -> Response:
    delivery = body.delivery()
    _merge_lengths(body)
    body.read_response_format()
    asked, options = Asked.of(body, is_chat=True), chat_options(body)
    order = body.chat_order(body.take_bulk("messages"), options, delivery, body.take_option(N), asked.logprobs)
    check_rest(body)
    call = await service.start(order, "text" if delivery.stream else "ending")
    form = partial(ReplyFormat, service.encoder.tokenizer, call.prompts[0], options, service.options)
    return await _answer(service, call, asked, await service.off_loop(form, body.size), [Echo()])


def chat_options(body: Body) -> ChatOptions:
    """With OpenAI's own fields, which bear on the prompt too."""
    options = body.chat_options()
    if (effort := body.take_option(REASONING_EFFORT)) is not None:
        variables = {REASONING_EFFORT.name: effort, **(options.chat_template_kwargs or {})}
        if variables[REASONING_EFFORT.name] != effort:
            raise invalid("reasoning_effort", "reasoning_effort and chat_template_kwargs disagree. Send one.")
        options = dataclasses.replace(options, chat_template_kwargs=variables)
    return options


def check_rest(body: Body) -> None:
    body.take_option(MODEL)
    for name in LABELS:
        body.take_bulk(name)
    body.refuse_rest(NEUTRAL)


def head(service: Service, call: Call, kind: str) -> Json:
    model = call.params[0].adapter or service.model_name
    return {
        "id": f"{'chat' * ('chat' in kind)}cmpl-{call.id}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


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


async def _answer(service: Service, call: Call, asked: Asked, form: ReplyFormat | None, echoes: list[Echo]) -> Response:
    show = service.encoder.without_special_tokens if asked.skips_special_tokens else lambda text, ended: text
    choices = [
        Choice(index, TokenFields(asked, service.encoder, each), show, form, each.text)
        for index, each in enumerate(each for each in echoes for _ in range(call.copies))
    ]
    # Where vLLM puts them: a chat has one prompt, and a completion one for each choice.
    prompt_ids = [{"prompt_token_ids": prompt} if asked.ids else {} for prompt in call.prompts]
    if call.watch == "text":
        answer = head(service, call, CHAT_CHUNK if form else "text_completion")
        return event_stream(_chunks(call, answer, choices, prompt_ids, asked))
    endings = await call.endings()
    answer = head(service, call, CHAT if form else "text_completion")
    answer |= {"usage": usage(endings, call.copies)} | (prompt_ids[0] if form else {})

    def whole(index: int) -> Json:
        return choices[index].whole(endings[index]) | ({} if form else prompt_ids[index])

    if asked.logprobs is None:
        return json_response(answer | {"choices": [whole(index) for index in range(len(choices))]})
    # As JSON they take many times their room, and long enough to hold up the event loop.
    longest = max(len(each.completion_ids) for each in endings) + max(len(each.samples) for each in echoes)
    size, as_text = _ENTRY_BYTES * (asked.logprobs + 1) * longest, lambda index: dumps(whole(index))
    texts = (await service.off_loop(partial(as_text, index), size) for index in range(len(choices)))
    return json_in_parts(answer, "choices", texts)


async def _chunks(
    call: Call, head: Json, choices: list[Choice], firsts: list[Json], asked: Asked
) -> AsyncIterator[Json]:
    """`firsts` are the fields that only an answer's first chunk has."""
    wanted = asked.stream_options

    def chunk(choice: Json, snapshot: Snapshot) -> Json:
        first, firsts[choice["index"]] = firsts[choice["index"]], {}
        # As in vLLM, a running usage is of this chunk's answer alone.
        tail = {"usage": usage([snapshot]) if "continuous_usage_stats" in wanted else None} if wanted else {}
        return head | tail | ({"choices": [choice], **first} if asked.is_chat else {"choices": [choice | first]})

    # OpenAI's client needs the answers of a chat to open in order, and counts the tokens of an opening twice.
    for choice in choices if asked.is_chat else ():
        yield chunk(choice.opening(), Snapshot(len(call.prompts[0])))
    async for index, snapshot in call.updates():
        if news := choices[index].news(snapshot):
            yield chunk(news, snapshot)
        if snapshot.finish_reason is not None:
            yield chunk(choices[index].closing(snapshot), snapshot)
    if "include_usage" in wanted:
        yield head | {"choices": [], "usage": usage(call.latest, call.copies)}
