"""Turns settled tokens into text that can be streamed, and decides when the text has ended."""

import bisect
from collections.abc import Callable

from diffulex.contract.outputs import FinishReason, Output
from diffulex.contract.sequence import Sequence

Decode = Callable[[list[int]], str]


class Detokenizer:
    """Decodes a growing list of ids piece by piece, at a cost that does not grow with it."""

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        # The ids of the last whole piece stay as context, since a token's text can depend on the one before.
        self._window: list[int] = []
        self._context = 0
        self._emitted = 0

    def push(self, ids: list[int]) -> str:
        """The new text, less a last character whose bytes may still be to come."""
        self._window += ids
        text = self._decode(self._window)
        whole = text.rstrip("\ufffd")
        piece = whole[self._emitted :]
        self._emitted += len(piece)
        if piece and whole == text:
            del self._window[: self._context]
            self._context = len(self._window)
            self._emitted = len(self._decode(self._window))
        return piece

    def flush(self) -> str:
        return self._decode(self._window)[self._emitted :] if self._window else ""


class Stopper:
    """Keeps an output's `text` and `token_ids`, holding back whatever may turn out to begin a stop string."""

    def __init__(self, seq: Sequence, output: Output, decode: Decode, watched: bool = True) -> None:
        self._output = output
        self._watched = watched
        self._stop_ids = seq.stop_ids
        self._stops = (*(seq.params.stop or ()), *(() if seq.params.ignore_eos or seq.holes else seq.model.stop_texts))
        self._max_run = seq.params.max_repetition_run
        self._room = len(seq.writable(0, seq.limit))
        self._detokenizer = Detokenizer(decode)
        self._held_text = ""
        self._held_ids: list[int] = []
        self._held_starts: list[int] = []  # where in the held text each held token starts
        self._last, self._run = -1, 0

    def feed(self, tokens: list[int]) -> FinishReason | None:
        """Take newly settled tokens. The outcome does not depend on how they were grouped into calls."""
        reason: FinishReason | None = None
        is_uneventful = self._max_run is None and len(tokens) < self._room and self._stop_ids.isdisjoint(tokens)
        visible = tokens if is_uneventful else []
        self._room -= len(visible)
        for token in () if is_uneventful else tokens:
            if token in self._stop_ids:
                reason = "eos"
                break
            visible.append(token)
            self._last, self._run = token, self._run + 1 if token == self._last else 1
            self._room -= 1
            if self._run == self._max_run or not self._room:
                reason = "repetition" if self._room else "length"
                break
        if not self._stops:
            self._output.token_ids += visible
            if self._watched:
                self._output.text += self._detokenizer.push(visible)
            return reason
        for token in visible:
            self._held_ids.append(token)
            self._held_starts.append(len(self._held_text))
            if self._meets_stop(self._detokenizer.push([token])):
                return "stop"
        self._release(self._first_possible_stop())
        return reason

    def close(self, reason: FinishReason) -> FinishReason:
        """Release what was held back. That can still complete a stop string."""
        if reason == "stop":
            return reason
        if not (self._watched or self._stops):
            self._output.text = self._detokenizer.push(self._output.token_ids)
        if self._meets_stop(self._detokenizer.flush()):
            return reason if reason in ("aborted", "error") else "stop"
        self._output.text += self._held_text
        self._output.token_ids += self._held_ids
        return reason

    def _meets_stop(self, piece: str) -> bool:
        self._held_text += piece
        found = [index for stop in self._stops if (index := self._held_text.find(stop)) >= 0]
        if found:
            self._release(min(found))
        return bool(found)

    def _first_possible_stop(self) -> int:
        text = self._held_text
        tails = ((index, text[index:]) for index in range(len(text)))
        return next((index for index, tail in tails if any(stop.startswith(tail) for stop in self._stops)), len(text))

    def _release(self, length: int) -> None:
        count = bisect.bisect_left(self._held_starts, length)
        self._output.text += self._held_text[:length]
        self._output.token_ids += self._held_ids[:count]
        self._held_text = self._held_text[length:]
        self._held_ids = self._held_ids[count:]
        self._held_starts = [start - length for start in self._held_starts[count:]]
