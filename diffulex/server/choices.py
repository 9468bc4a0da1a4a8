"""One answer in OpenAI's shape, whole or piece by piece."""

from collections.abc import Callable

from diffulex.server.call import Snapshot
from diffulex.server.logprobs import TokenFields
from diffulex.server.responses import Json
from diffulex.text.replies import Reply, ReplyFormat, message

Show = Callable[[str, bool], str]
"""What a client is shown of a text, given whether it has ended."""


class Choice:
    """A chat's has a `form`. A completion's may have an `echo`, which comes before its text."""

    def __init__(self, index: int, tokens: TokenFields, show: Show, form: ReplyFormat | None, echo: str) -> None:
        self._index, self._tokens, self._show, self._echo = index, tokens, show, echo
        self._is_chat, self._reply = form is not None, Reply(form)
        self._sent = dict.fromkeys(self._reply.texts, 0)
        self._calls_sent = 0

    def whole(self, ending: Snapshot) -> Json:
        texts = self._texts(ending)
        said = {"message": message(texts, self._reply.calls)} if self._is_chat else {"text": texts["content"]}
        return self._with(said, ending) | self._tokens.take(ending)

    def opening(self) -> Json:
        return self._with({"delta": {"role": "assistant", "content": ""}})

    def news(self, snapshot: Snapshot) -> Json | None:
        """What has settled since the last call, if anything. A tool call comes whole, once it has parsed."""
        texts, calls = self._texts(snapshot), self._reply.calls
        delta: Json = {name: piece for name, text in texts.items() if (piece := text[self._sent[name] :])}
        if new := [{"index": at, **calls[at]} for at in range(self._calls_sent, len(calls))]:
            delta["tool_calls"] = new
        self._sent, self._calls_sent = {name: len(text) for name, text in texts.items()}, len(calls)
        if delta or self._tokens.has_news(snapshot):
            return self._with(self._piece(delta)) | self._tokens.take(snapshot)
        return None

    def closing(self, ending: Snapshot) -> Json:
        return self._with(self._piece({}), ending)

    def _texts(self, snapshot: Snapshot) -> dict[str, str]:
        """The reply is read before special tokens are left out, since those may be its delimiters."""
        self._reply.read(snapshot.text, snapshot.finish_reason)
        texts = {name: self._show(text, bool(snapshot.finish_reason)) for name, text in self._reply.texts.items()}
        return texts | {"content": self._echo + texts["content"]}

    def _piece(self, delta: Json) -> Json:
        return {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}

    def _with(self, said: Json, ending: Snapshot | None = None) -> Json:
        """OpenAI tells only an answer that ended from one that was cut off. `stop_reason` is the engine's own word."""
        reason, ended = ending and ending.finish_reason, "tool_calls" if self._reply.calls else "stop"
        finish = reason and (ended if reason in ("eos", "stop") else "length")
        return {"index": self._index, **said, "logprobs": None, "finish_reason": finish, "stop_reason": reason}
