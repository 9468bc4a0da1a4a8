"""Why a request got no answer."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")

# These turn a request away. The rest end one that was admitted.
REJECTIONS = {
    "invalid_request": 400,
    "malformed_body": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "body_timeout": 408,
    "conflict": 409,
    "body_too_large": 413,
    "queue_full": 429,
    "not_ready": 503,
}
_STATUS = REJECTIONS | {"disconnected": 499, "error": 500, "engine_failed": 503, "shutdown": 503, "timeout": 504}
_STATUS_AT = {"/generate": {"malformed_body": 422, "error": 503}}  # what that route's clients expect
_LONGEST_MESSAGE = 1000  # a message may quote what the client sent


class HttpError(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.code, self.status = code, _STATUS[code]
        self.message = message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "..."
        self.param = param and param[:_LONGEST_MESSAGE]
        super().__init__(self.message)

    def status_at(self, path: str) -> int:
        return _STATUS_AT.get(path, {}).get(self.code, self.status)

    def body(self) -> dict[str, Any]:
        """In OpenAI's format."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def invalid(param: str | None, message: str) -> HttpError:
    return HttpError("invalid_request", message, param)


async def unless(failure: "asyncio.Future[HttpError]", work: Awaitable[T]) -> T:
    """The result of `work`. If `failure` comes first, the work is cancelled and the failure raised."""
    pending: asyncio.Future[Any] = asyncio.ensure_future(work)
    try:
        await asyncio.wait([pending, failure], return_when=asyncio.FIRST_COMPLETED)
        if pending.done():
            return pending.result()
    finally:
        pending.cancel()
    # A copy, since one failure is raised in many tasks and each would lengthen its traceback.
    raise HttpError(failure.result().code, failure.result().message)
