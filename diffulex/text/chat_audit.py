"""Finds what a chat template leaves out of a prompt, by rendering altered copies of the request.

Every text gets a mark at each end. If the marked prompt, less its marks, is the real one, then the marks that are
missing show exactly what was left out. That takes one more rendering. What can't carry a mark, such as a number or a
role, is changed alone, and counts as read if the prompt changes with it.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Path = tuple[Any, ...]
Request = Mapping[str, Any]
"""The arguments of a rendering, by their names in a chat request."""
Render = Callable[[Request], str | None]
"""None if the template raises."""

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "reasoning", "thinking")
# Templates cut texts at tags such as </think>, so marks go between tags, which stay as they are.
_TAG = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\])")
# Both keep the cost of a request in proportion to its size.
_MOST_TAGS = 16
_MOST_TRIALS = 32


def dropped_part(request: Request, prompt: str, render: Render) -> Path | None:
    """The first thing in the messages, tools or documents that has no part in `prompt`."""
    parts = dict(_parts(request))
    texts = {path: value for path, value in parts.items() if isinstance(value, str) and not _is_keyword(path)}
    marks = _Marks()
    marked = {path: marks.put(_alias(path), text) for path, text in texts.items()}
    shown = render(_with(request, marked)) or ""
    is_exact, seen, folded = marks.pattern.sub("", shown) == prompt, set(marks.pattern.findall(shown)), prompt.lower()

    doubts: dict[Any, Path] = {}
    for path, value in parts.items():
        if path not in texts:
            if _is_link(path) or f'"{path[-1]}": {json.dumps(value, default=str)}' not in prompt:
                # A schema repeats itself, and one trial stands for all. A message's place may decide what is read.
                doubts.setdefault(path if path[0] == "messages" else (path[0], path[-1], repr(value)), path)
            continue
        has_marks = seen.issuperset(marks.pattern.findall(marked[path]))
        has_words = is_exact or _has_words(folded, value)
        if (is_exact and not has_marks) or (not has_words and _is_speech(path)):
            return path
        if not (has_marks and has_words):
            doubts[path] = path
    # The shallowest first: a message's own keys matter more than the corners of a tool's schema.
    trials = sorted(doubts.values(), key=len)[:_MOST_TRIALS]
    return next((path for path in trials if render(_with(request, {path: _other(parts[path])})) == prompt), None)


def reads_variable(name: str, source: str, request: Request, render: Render) -> bool:
    """Whether some other value, or none, gives another prompt. The value that was given may well be the default."""
    variables = request["chat_template_kwargs"]
    uses = re.findall(rf"\b{re.escape(name)}\b[^%}}]*", source)
    compared = dict.fromkeys(word for use in uses for word in re.findall(r"""['"]([\w.-]+)['"]""", use))
    others = [{key: value for key, value in variables.items() if key != name}]
    others += [{**variables, name: value} for value in (False, True, "?", *compared)]
    # A variable such as enable_thinking shapes the generation prompt, which this request may have left off.
    opening = {**request, "add_generation_prompt": True, "continue_final_message": False}
    for base in [request] if request["add_generation_prompt"] else [request, opening]:
        prompt = render(base)
        if any(render({**base, "chat_template_kwargs": other}) != prompt for other in others):
            return True
    return False


def spell(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


class _Marks:
    """Digits, which survive escaping and changes of case."""

    def __init__(self) -> None:
        self._salt = str(10**9 + secrets.randbelow(9 * 10**9))
        self._count = 0
        self._marked: dict[tuple[Path, str], str] = {}
        self.pattern = re.compile(rf"{self._salt}\d{{7}}")

    def put(self, path: Path, text: str) -> str:
        if (path, text) not in self._marked:
            pieces = _TAG.split(text, _MOST_TAGS)
            if not any(piece.strip() for piece in pieces[::2]):
                pieces = [text]
            pieces[::2] = map(self._around, pieces[::2])
            self._marked[path, text] = "".join(pieces)
        return self._marked[path, text]

    def _around(self, piece: str) -> str:
        """Inside the white space, which templates trim."""
        if not (core := piece.strip()):
            return piece
        self._count += 2
        return piece.replace(core, f"{self._salt}{self._count:07}{core}{self._salt}{self._count + 1:07}", 1)


def _parts(request: Request) -> Iterator[tuple[Path, Any]]:
    """Each value that says something."""
    calls: Sequence[Mapping[str, Any]] = []  # those still to be answered, in order
    for index, message in enumerate(request["messages"]):
        implied = {"role"} if message["role"] in _USUAL_ROLES else set()
        if message["role"] == "tool":
            # Where a result's place tells which call it answers, its id and name add nothing. Elsewhere the id must.
            call, calls = calls[0] if calls else {}, calls[1:]
            function = call.get("function", call)
            is_in_place = None in (ids := (call.get("id"), message.get("tool_call_id"))) or ids[0] == ids[1]
            if is_in_place:
                implied.add("tool_call_id")
            if not is_in_place or (isinstance(function, Mapping) and function.get("name") == message.get("name")):
                implied.add("name")
        else:
            calls = message.get("tool_calls") or []
        for path, value in _leaves({key: message[key] for key in message if key not in implied}, ()):
            if not _is_envelope(path, value):
                yield ("messages", index, *path), value
    for field in ("tools", "documents"):
        yield from (leaf for leaf in _leaves(request[field], (field,)) if not _is_envelope(*leaf))


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for step, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(child, (*path, step))
    elif value.strip() if isinstance(value, str) else value is not None and value is not False:
        yield path, value


def _is_envelope(path: Path, value: Any) -> bool:
    """Part of the wire format, and not addressed to the model."""
    match path:
        case ("tool_calls", _, "id" | "index") | ("content", _, "type") | ("content", _, "cache_control", *_):
            return True
        case ("tool_calls" | "tools", _, "type"):
            return value == "function"
        case ("tools", _, "function", "parameters", "type"):
            return value == "object"
    return False


def _is_keyword(path: Path) -> bool:
    """Templates compare these, so a mark would send them down another branch."""
    return path[-1] == "type" or (path[0] == "messages" and path[2:] == ("role",)) or _is_link(path)


def _is_link(path: Path) -> bool:
    return path[0] == "messages" and path[2:] == ("tool_call_id",)


def _is_speech(path: Path) -> bool:
    return path[0] == "messages" and path[2] in ("content", *_REASONING)


def _alias(path: Path) -> Path:
    """Clients send the same reasoning under several names, and one of them is enough."""
    return (*path[:-1], _REASONING[0]) if path[-1] in _REASONING else path


def _has_words(prompt: str, text: str) -> bool:
    words = set(re.findall(r"\w+", _TAG.sub(" ", text)))
    return all(word.lower() in prompt or json.dumps(word)[1:-1].lower() in prompt for word in words)


def _other(value: Any) -> Any:
    if isinstance(value, int | float):
        return False if value is True else 0 if value else 1
    return "?" if value != "?" else "!"


def _with(value: Any, changes: Mapping[Path, Any], path: Path = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: _with(child, changes, (*path, key)) for key, child in value.items()}
    if isinstance(value, list | tuple):
        children = [_with(child, changes, (*path, index)) for index, child in enumerate(value)]
        return children if isinstance(value, list) else tuple(children)
    return changes.get(path, value)
