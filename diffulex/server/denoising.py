"""The events of a stream that shows each denoising step, or the text as it settles."""

from collections.abc import AsyncIterator

from diffulex.contract.options import Option
from diffulex.server.body import Body
from diffulex.server.call import Call, Snapshot, Watch
from diffulex.server.encoding import Encoder
from diffulex.server.responses import Json
from diffulex.text.stopping import Decode

STREAM_MODE = Option(
    "stream_mode", str, "denoise", True, ("denoise", "block_append"), "Stream each denoising step, or settled text."
)


def watch_of(body: Body, stream: bool) -> Watch:
    mode = body.take_option(STREAM_MODE)
    return "ending" if not stream else "steps" if mode == "denoise" else "text"


async def events(call: Call, encoder: Encoder) -> AsyncIterator[Json]:
    before = Snapshot()
    async for _, snapshot in call.updates():
        if call.watch == "steps":
            erased = [] if snapshot.finish_reason else snapshot.erased_since(before)
            yield _buffer_snapshot(snapshot, encoder.config.model.mask_token_id, encoder.decode) | {"erased": erased}
        elif (event := _append(snapshot, before))["text"] or event["token_ids"]:
            yield event
        before = snapshot


def _buffer_snapshot(snapshot: Snapshot, mask_id: int | None, decode: Decode) -> Json:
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


def _append(snapshot: Snapshot, before: Snapshot) -> Json:
    offset = len(before.token_ids)
    return {
        "event": "append",
        "token_offset": offset,
        "text": snapshot.text[len(before.text) :],
        "token_ids": snapshot.token_ids[offset:],
        **_progress(snapshot),
    }


def _progress(snapshot: Snapshot) -> Json:
    finished = snapshot.finish_reason is not None
    return {"nfe": snapshot.nfe, "steps": snapshot.steps, "finished": finished, **speed(snapshot)}


def speed(snapshot: Snapshot) -> Json:
    tokens = len(snapshot.filled_ids)
    return {
        "engine_decode_time_s": snapshot.seconds,
        "engine_decode_tokens": tokens,
        "engine_decode_tps": tokens / snapshot.seconds if snapshot.seconds else None,
    }
