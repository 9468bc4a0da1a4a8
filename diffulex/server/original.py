"""The original Diffulex's /generate, and its chat route, which a client asks for by sending `stream_mode`."""

import dataclasses
from collections.abc import AsyncIterator

from starlette.responses import Response

from diffulex.contract.original import completion_reason
from diffulex.server import denoising, openai
from diffulex.server.body import Body
from diffulex.server.call import Call, Snapshot
from diffulex.server.encoding import Encoder
from diffulex.server.responses import Json, event_stream, json_response
from diffulex.server.service import Service

_ROLE_LINES = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
"""What stands in for a missing chat template."""


async def generate(body: Body, service: Service) -> Response:
    delivery = body.delivery()
    watch = denoising.watch_of(body, delivery.stream)
    order = body.prompt_order([body.take_bulk("prompt")], delivery)
    # The original's clients count on other fields being ignored. The answer at least says which were.
    ignored = {"ignored_fields": [name[:100] for name in body.left]} if body.left else {}
    call = await service.start(order, watch)
    head = {"id": f"diffulex-{call.id}"}
    if delivery.stream:
        events = _events(call, service.encoder, head, ignored)
        return event_stream(events, lambda error: head | {"event": "error", "message": error.message})
    (ending,) = await call.endings()
    return json_response(head | _reply(ending, service.encoder) | ignored)


async def either_chat(body: Body, service: Service) -> Response:
    if denoising.STREAM_MODE.name not in body.left:
        return await openai.chat_completions(body, service)
    delivery = body.delivery()
    watch = denoising.watch_of(body, delivery.stream)
    options = openai.chat_options(body)
    if not (options.chat_template or service.encoder.tokenizer.chat_template):
        options = dataclasses.replace(options, chat_template=_ROLE_LINES, add_special_tokens=True)
    order = body.chat_order(body.take_bulk("messages"), options, delivery)
    openai.check_rest(body)
    call = await service.start(order, watch)
    if watch == "steps":
        head = openai.head(service, call, "diffulex.chat.completion.denoise")
        return event_stream(_events(call, service.encoder, head, {}))
    if watch == "text":
        return event_stream(_chunks(call, openai.head(service, call, openai.CHAT_CHUNK)))
    (ending,) = await call.endings()
    head = openai.head(service, call, openai.CHAT)
    return json_response(head | _last_word(ending, {"message": {"role": "assistant", "content": ending.text}}))


async def _events(call: Call, encoder: Encoder, head: Json, last: Json) -> AsyncIterator[Json]:
    async for event in denoising.events(call, encoder):
        yield head | event
    yield head | {"event": "final"} | _reply(call.latest[0], encoder) | last


def _reply(ending: Snapshot, encoder: Encoder) -> Json:
    return {
        "text": ending.text,
        "token_ids": ending.token_ids,
        "nfe": ending.nfe,
        "steps": ending.steps,
        "finish_reason": _reason(ending),
        "full_text": encoder.decode(ending.filled_ids),
        "full_token_ids": ending.filled_ids,
        **denoising.speed(ending),
    }


async def _chunks(call: Call, head: Json) -> AsyncIterator[Json]:
    sent = 0
    async for _, snapshot in call.updates():
        if piece := snapshot.text[sent:]:
            delta = {"content": piece} if sent else {"role": "assistant", "content": piece}
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
            sent = len(snapshot.text)
    yield head | _last_word(call.latest[0], {"delta": {}})


def _last_word(ending: Snapshot, content: Json) -> Json:
    choice = {"index": 0, **content, "finish_reason": _reason(ending)}
    return {"choices": [choice], "usage": openai.usage([ending])}


def _reason(ending: Snapshot) -> str | None:
    return completion_reason(ending.finish_reason, len(ending.token_ids) == ending.max_tokens)
