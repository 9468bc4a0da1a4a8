"""Chat messages, rendered by a tokenizer's template."""

import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from diffulex.contract.errors import UsageError, warn
from diffulex.contract.options import Checked, option
from diffulex.text.chat_audit import Path, Request, dropped_part, reads_variable, spell
from diffulex.text.prompts import encode_text

Message = Mapping[str, Any]
Messages = Sequence[Message]

# Passed on by `apply_chat_template` to its renderer, where a caller's value would collide with the library's.
_RENDERER_ARGUMENTS = {"messages", "conversations"}
_USER: Message = {"role": "user", "content": "."}
_ANSWER: Message = {"role": "assistant", "content": "."}


class ChatError(UsageError):
    """`field` is the argument of the request that is at fault."""

    field: str

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message, field=field)


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Checked):
    """What a chat request says beside its messages."""

    tools: Sequence[Any] | None = option(None, "JSON schemas of the functions that the model may call.")
    documents: Sequence[Mapping[str, Any]] | None = option(None, "Sources to answer from, each with a title and text.")
    chat_template: str | None = option(None, "A Jinja template, or the name of one of the tokenizer's.")
    chat_template_kwargs: Mapping[str, Any] | None = option(None, "Variables for the template.")
    add_generation_prompt: bool | None = option(None, "Open a new answer. By default, unless one is continued.")
    continue_final_message: bool = option(False, "Leave the last message open, for the model to go on with.")
    add_special_tokens: bool = option(False, "Add the tokenizer's special tokens to those that the template writes.")
    allow_dropped_parts: bool = option(False, "Warn, and do not refuse, when the template leaves something out.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.add_generation_prompt and self.continue_final_message:
            message = "continue_final_message goes on with the last message, so add_generation_prompt cannot be true."
            raise ChatError(message, "continue_final_message")
        if self.add_generation_prompt is None:
            object.__setattr__(self, "add_generation_prompt", not self.continue_final_message)
        if self.tools is not None:
            object.__setattr__(self, "tools", [_tool_schema(tool) for tool in self.tools])
            if not _is_list_of_objects(self.tools):
                raise ChatError("tools must be a list of objects.", "tools")


class ChatTemplate:
    """Takes messages in OpenAI's shapes.

    Templates differ in the shapes that they read, and given another they print it as Python would, skip it, or raise.
    So each is probed once, and the messages are adapted to it.

    `source` stands in for the tokenizer's template, and `defaults` are variables that a request may set otherwise.
    """

    def __init__(self, tokenizer: Any, source: str | None = None, defaults: Mapping[str, Any] | None = None) -> None:
        self._tokenizer, self._source, self._defaults = tokenizer, source, defaults or {}
        self._reads = functools.cache(self._probe_content)
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, *_RENDERER_ARGUMENTS, *tokenizer.special_tokens_map, "self"}

    def encode_all(self, conversations: Sequence[Messages], options: ChatOptions) -> list[list[int]]:
        prompts = []
        for index, messages in enumerate(conversations):
            try:
                text = self._checked(messages, options)
            except ChatError as error:
                error.args = (f"Conversation {index}: " * (len(conversations) > 1) + str(error),)
                raise
            prompts.append(encode_text(self._tokenizer, text, options.add_special_tokens))
        return prompts

    def encode(self, messages: Messages, tools: Any = None, variables: Mapping[str, Any] | None = None) -> list[int]:
        text = self.render(messages, tools, variables)
        return encode_text(self._tokenizer, text, add_special_tokens=False)  # the template writes them itself

    def render(self, messages: Messages, tools: Any = None, variables: Mapping[str, Any] | None = None) -> str:
        """For a prompt that a config describes. A config outlives a change of model, so a loss is only a warning."""
        options = ChatOptions(tools=tools, chat_template_kwargs=variables, allow_dropped_parts=True)
        return self._checked(messages, options)

    def request(self, messages: Any, options: ChatOptions) -> Request:
        """Check the shapes of a conversation, and put it together with its options."""
        if not (self._source or self._tokenizer.chat_template):
            raise ChatError("This tokenizer has no chat template. Pass a plain prompt, or set tokenizer_path.")
        if not isinstance(messages, list | tuple) or not messages:
            raise ChatError("messages must be a list with at least one message.")
        if clashes := ", ".join(sorted(self._reserved.intersection(options.chat_template_kwargs or ()))):
            message = f"chat_template_kwargs holds template variables only, and cannot set {clashes}."
            raise ChatError(message, "chat_template_kwargs")
        return _request([self._message(each, f"messages[{index}]") for index, each in enumerate(messages)], options)

    def prompt(self, request: Request) -> str:
        """The text up to where the model's answer starts."""
        return self._apply({**request, "messages": [self._adapt(message) for message in request["messages"]]})

    def loss(self, request: Request, prompt: str) -> ChatError | None:
        """The first thing that the request says and its prompt doesn't."""
        if path := dropped_part(request, prompt, self._try):
            return ChatError(_describe(path, request), path[0])
        for name, value in request["chat_template_kwargs"].items():
            source = self._tokenizer.get_chat_template(self._source, request["tools"])
            if value is not None and not reads_variable(name, source, request, self._try):
                return ChatError(f"The chat template ignores chat_template_kwargs.{name}.", "chat_template_kwargs")
        is_closed = not (request["add_generation_prompt"] or request["continue_final_message"])
        if is_closed and self._always_opens_answer and self._try({**request, "add_generation_prompt": True}) == prompt:
            message = "The chat template ignores add_generation_prompt, and always opens a new answer."
            return ChatError(message, "add_generation_prompt")
        return None

    def _checked(self, messages: Messages, options: ChatOptions) -> str:
        request = self.request(messages, options)
        prompt = self.prompt(request)
        if loss := self.loss(request, prompt):
            if not options.allow_dropped_parts:
                raise ChatError(f"{loss} Leave it out, or set allow_dropped_parts.", loss.field)
            warn(str(loss))
        return prompt

    def _apply(self, request: Request) -> str:
        arguments = {**self._defaults, **request, **request["chat_template_kwargs"]}
        messages = arguments.pop("messages")
        del arguments["chat_template_kwargs"]
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self._source, tokenize=False, **arguments
            )
        except Exception as error:  # a template is the checkpoint's own program, and may raise anything
            roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in messages))
            raise ChatError(f"The chat template refused these messages: {error} (Their roles: {roles}.)") from error

    def _try(self, request: Request) -> str | None:
        try:
            return self.prompt(request)
        except ChatError:
            return None

    def _message(self, message: Any, where: str) -> Message:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ChatError(f"{where} must be an object with a role.")
        content, calls = message.get("content"), message.get("tool_calls")
        if calls is not None:
            if not _is_list_of_objects(calls):
                raise ChatError(f"{where}.tool_calls must be a list of objects.")
            message = {**message, "tool_calls": [self._tool_call(call) for call in calls]}
        if content is None and message["role"] == "assistant":
            return {**message, "content": ""}
        if not isinstance(content, str) and not _is_list_of_objects(content):
            raise ChatError(f"{where}.content must be a string or a list of parts.")
        for part in () if isinstance(content, str) else message["content"]:
            if part.get("type") != "text":
                raise ChatError(f"{where}.content has a part of type {part.get('type')!r}. Only text is supported.")
            if not isinstance(part.get("text"), str):
                raise ChatError(f"{where}.content has a text part without text.")
        return message

    def _tool_call(self, call: Message) -> Message:
        """OpenAI's arguments are JSON in a string, and most templates want the object."""
        function = call.get("function")
        text = function.get("arguments") if isinstance(function, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(text, str) or self._reads_text_arguments:
            return call
        try:
            arguments = json.loads(text)
        except (ValueError, RecursionError):
            return call  # models do write broken JSON, and the history shows what they wrote
        return {**call, "function": {**function, "arguments": arguments}}

    def _adapt(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if role == "developer" and not self._knows_developer:
            role = "system"
        like = role if role in ("system", "developer", "assistant", "tool") else "user"
        if isinstance(content, str):
            if content and not self._reads(like, False) and self._reads(like, True):
                content = [{"type": "text", "text": content}]
        elif not self._reads("user", True) or (not self._reads(like, True) and self._reads(like, False)):
            content = "\n".join(part["text"] for part in content)
        return {**message, "role": role, "content": content}

    def _probe_content(self, role: str, as_parts: bool) -> bool:
        parts = [{"type": "text", "text": "probe"}]
        shown = self._probe(_around(role, parts if as_parts else "probe"))
        return "probe" in shown and str(parts) not in shown

    @functools.cached_property
    def _knows_developer(self) -> bool:
        """It shows the message, and not just as it would any stranger's."""
        for before in ([], [_USER, _ANSWER]):
            shown, strangers = (self._probe([*before, *_around(role, "probe")]) for role in ("developer", "stranger"))
            if "probe" in shown and shown != strangers:
                return True
        return False

    @functools.cached_property
    def _reads_text_arguments(self) -> bool:
        arguments = '{"probe":1}'
        return arguments in self._probe(_around("tool", ".", arguments))

    @functools.cached_property
    def _always_opens_answer(self) -> bool:
        """Some templates have no generation prompt at all. Those write the same after an answer, whatever follows."""
        answered = [_USER, {**_ANSWER, "content": "probe"}]
        last, followed = (self._probe(each).partition("probe")[2] for each in (answered, [*answered, _USER]))
        return not followed.startswith(last.rstrip())

    def _probe(self, messages: Messages) -> str:
        try:
            return self._apply(_request(messages, ChatOptions()))
        except ChatError:
            return ""


def _request(messages: Messages, options: ChatOptions) -> Request:
    return {
        "messages": messages,
        "tools": options.tools or None,
        "documents": options.documents or None,
        "chat_template_kwargs": options.chat_template_kwargs or {},
        "add_generation_prompt": options.add_generation_prompt,
        "continue_final_message": options.continue_final_message,
    }


def _around(role: str, content: Any, arguments: Any = None) -> list[Message]:
    """A short conversation with such a message in its usual place."""
    message = {"role": role, "content": content}
    if role == "tool":
        call = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": arguments or {}}}
        return [_USER, {**_ANSWER, "content": "", "tool_calls": [call]}, {**message, "tool_call_id": call["id"]}]
    if role == "assistant":
        return [_USER, message, _USER]
    return [message] if role == "user" else [message, _USER]


def _describe(path: Path, request: Request) -> str:
    said = f"The chat template leaves {spell(path)} out of the prompt"
    if path[0] != "messages":
        return f"{said}."
    message = request["messages"][path[1]]
    if path[2] == "tool_call_id" and message["role"] == "tool":
        return f"{said}, so results must come in the order of their calls."
    if path[2] == "content" and "</think>" in str(message["content"]) and message["role"] == "assistant":
        return f"{said}, or the reasoning in it before </think>."
    return f"{said}, in whole or in part (role {message['role']!r})."


def _tool_schema(tool: Any) -> Any:
    if not inspect.isroutine(tool):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers has an exception class for each thing that a function can lack
        raise ChatError(f"tools has a function that can't be described: {error}", "tools") from error


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)
