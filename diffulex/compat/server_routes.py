"""The original Diffulex's /generate, and its chat route, which a client asks for by sending `stream_mode`."""

import dataclasses
from collections.abc import AsyncIterator

from starlette.responses import Response

from diffulex.compat import server_shapes as shapes
from diffulex.options import Option
from diffulex.server import openai
from diffulex.server.body import Body
from diffulex.server.call import Call, Snapshot, Watch
from diffulex.server.encoding import Encoder
from diffulex.server.responses import Json, event_stream, json_response, new_id
from diffulex.server.service import Service

STREAM_MODE = Option(
    "stream_mode", str, "denoise", True, ("denoise", "block_append"), "Stream each denoising step, or settled text."
)


def asks_for_original(body: Body) -> bool:
    return STREAM_MODE.name in body.left


async def generate(body: Body, service: Service) -> Response:
    delivery = body.delivery()
    watch = _watch(body, delivery.stream)
    order = body.prompt_order([body.take_bulk("prompt")], delivery)
    head = {"id": new_id("diffulex")}
    # The original's clients count on other fields being ignored. The answer at least says which were.
    ignored = {"ignored_fields": [name[:100] for name in body.left]} if body.left else {}
    call = await service.start(order, watch)
    if delivery.stream:
        events = _events(call, service.encoder, head, ignored)
        return event_stream(events, lambda error: head | {"event": "error", "message": error.message})
    (ending,) = await call.endings()
    return json_response(head | shapes.reply(ending, call.params[0].max_tokens, service.encoder.decode) | ignored)


async def chat(body: Body, service: Service) -> Response:
    delivery = body.delivery()
    watch = _watch(body, delivery.stream)
    options = openai.chat_options(body)
    if not (options.chat_template or service.encoder.tokenizer.chat_template):
        options = dataclasses.replace(options, chat_template=shapes.ROLE_LINES, add_special_tokens=True)
    order = body.chat_order(body.take_bulk("messages"), options, delivery)
    openai.check_rest(body)
    call = await service.start(order, watch)
    if watch == "steps":
        head = openai.head(service, openai.CHAT, "diffulex.chat.completion.denoise")
        return event_stream(_events(call, service.encoder, head, {}))
    if watch == "text":
        return event_stream(_chunks(call, openai.head(service, openai.CHAT, openai.CHAT.chunk)))
    (ending,) = await call.endings()
    head = openai.head(service, openai.CHAT, openai.CHAT.whole)
    return json_response(head | _last_word(call, ending, openai.CHAT.as_answer(ending.text)))


def _watch(body: Body, stream: bool) -> Watch:
    mode = body.take_option(STREAM_MODE)
    return "ending" if not stream else "steps" if mode == "denoise" else "text"


async def _events(call: Call, encoder: Encoder, head: Json, last: Json) -> AsyncIterator[Json]:
    before = Snapshot()
    async for _, snapshot in call.updates():
        if call.watch == "steps":
            yield head | shapes.buffer_snapshot(snapshot, encoder.config.model.mask_token_id, encoder.decode)
        elif (event := shapes.append(snapshot, before))["text"] or event["token_ids"]:
            yield head | event
        before = snapshot
    yield head | {"event": "final"} | shapes.reply(before, call.params[0].max_tokens, encoder.decode) | last


async def _chunks(call: Call, head: Json) -> AsyncIterator[Json]:
    sent = 0
    async for _, snapshot in call.updates():
        if piece := snapshot.text[sent:]:
            yield head | {"choices": [{"index": 0, **openai.CHAT.as_piece(piece, not sent), "finish_reason": None}]}
            sent = len(snapshot.text)
    yield head | _last_word(call, call.latest[0], {"delta": {}})


def _last_word(call: Call, ending: Snapshot, content: Json) -> Json:
    reason = shapes.completion_reason(ending.finish_reason, len(ending.token_ids) == call.params[0].max_tokens)
    return {"choices": [{"index": 0, **content, "finish_reason": reason}], "usage": openai.usage([ending])}
