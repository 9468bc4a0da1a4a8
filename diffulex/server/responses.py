"""JSON and server-sent events."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

from diffulex.server.errors import HttpError

Json = dict[str, Any]


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(content), status, headers, "application/json")


def json_in_parts(content: Json, name: str, items: AsyncIterator[str]) -> Response:
    """`content` with one more field, a list whose items are made only as the client reads."""

    async def parts() -> AsyncIterator[str]:
        before = dumps(content | {name: []}).removesuffix("]}")
        async for item in items:
            yield before + item
            before = ","
        yield "]}"

    return StreamingResponse(parts(), media_type="application/json")


def event_stream(events: AsyncIterator[Json], on_error: Callable[[HttpError], Json] = HttpError.body) -> Response:
    """The status has gone out before a stream can fail, so a failure is its last event."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {dumps(event)}\n\n"
        except HttpError as error:
            yield f"data: {dumps(on_error(error))}\n\n"
        yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")


def dumps(content: Json) -> str:
    # ASCII only: an error may quote a lone surrogate, and some clients split lines at U+2028 and U+0085.
    return json.dumps(content, separators=(",", ":"), ensure_ascii=True)
