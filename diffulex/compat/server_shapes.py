"""The original Diffulex's names and shapes for what its server answers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffulex.server.call import Snapshot
    from diffulex.server.errors import HttpError

Json = dict[str, Any]
Decode = Callable[[list[int]], str]

ROLE_LINES = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
"""What stands in for a missing chat template."""

_REASONS = {"eos": "eos_token_generated", "max_nfe": "max_nfe_reached", "repetition": "max_repetition_run_reached"}


def completion_reason(finish_reason: str | None, at_max_tokens: bool) -> str | None:
    """The original's name for a finish reason. Those that it never had keep ours."""
    if finish_reason == "length":
        return "max_new_tokens_reached" if at_max_tokens else "max_model_len_reached"
    return finish_reason and _REASONS.get(finish_reason, finish_reason)


def error_fields(error: "HttpError") -> Json:
    return {"detail": error.message}


def error_status(path: str, error: "HttpError") -> int:
    if path != "/generate":
        return error.status
    return {"malformed_body": 422, "error": 503}.get(error.code, error.status)


def reply(ending: "Snapshot", max_tokens: int, decode: Decode) -> Json:
    full_ids = _filled(ending)
    return {
        "text": ending.text,
        "token_ids": ending.token_ids,
        "nfe": ending.nfe,
        "finish_reason": completion_reason(ending.finish_reason, len(ending.token_ids) == max_tokens),
        "full_text": decode(full_ids),
        "full_token_ids": full_ids,
        **_speed(ending),
    }


def buffer_snapshot(snapshot: "Snapshot", mask_id: int | None, decode: Decode) -> Json:
    """The whole output so far, masks included. The last one is the answer, without what lay past its end."""
    draft = () if snapshot.finish_reason else (mask_id if token is None else token for token in snapshot.draft_ids)
    ids = [*snapshot.token_ids, *(token for token in draft if token is not None)]
    return {
        "event": "buffer_snapshot",
        "token_offset": 0,
        "absolute_start": snapshot.prompt_tokens,
        "absolute_end": snapshot.prompt_tokens + len(ids),
        "text": snapshot.text if snapshot.finish_reason else decode(ids),
        "token_ids": ids,
        **_progress(snapshot),
    }


def append(snapshot: "Snapshot", before: "Snapshot") -> Json:
    offset = len(before.token_ids)
    return {
        "event": "append",
        "token_offset": offset,
        "text": snapshot.text[len(before.text) :],
        "token_ids": snapshot.token_ids[offset:],
        **_progress(snapshot),
    }


def _filled(snapshot: "Snapshot") -> list[int]:
    return [*snapshot.token_ids, *(token for token in snapshot.draft_ids if token is not None)]


def _progress(snapshot: "Snapshot") -> Json:
    return {"nfe": snapshot.nfe, "finished": snapshot.finish_reason is not None, **_speed(snapshot)}


def _speed(snapshot: "Snapshot") -> Json:
    tokens = len(_filled(snapshot))
    return {
        "engine_decode_time_s": snapshot.seconds,
        "engine_decode_tokens": tokens,
        "engine_decode_tps": tokens / snapshot.seconds if snapshot.seconds else None,
    }
