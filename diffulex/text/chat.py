"""Chat messages, rendered by a tokenizer's template."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from jinja2.meta import find_undeclared_variables
from jinja2.sandbox import SandboxedEnvironment

from diffulex.contract.errors import UsageError, warn
from diffulex.contract.options import Checked, option
from diffulex.text.prompts import encode_text

Message = Mapping[str, Any]
Messages = Sequence[Message]

# Passed on by `apply_chat_template` to its renderer, where a caller's value would collide with the library's.
_RENDERER_ARGUMENTS = {"messages", "conversations"}
_SHOWN = re.compile(r"messages\[\d+]\.(content(\[\d+]\.text)?|refusal|((tool_calls\[\d+]|function(_call)?)\.)*name)")
"""The places of the texts that a template must show. Reasoning is not among them, since templates drop it by design."""
_USER: Message = {"role": "user", "content": "."}
_ANSWER: Message = {"role": "assistant", "content": "."}


class ChatError(UsageError):
    """`field` is the argument of the request that is at fault."""

    def __init__(self, message: str, field: str = "messages") -> None:
        super().__init__(message, field=field)


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Checked):
    """What a chat request says beside its messages."""

    tools: Sequence[Any] | None = option(None, "JSON schemas of the functions that the model may call.")
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] = option(
        "auto", "Whether the reply may or must call a tool, or in OpenAI's shape the one function that it must call."
    )
    parallel_tool_calls: bool = option(True, "If false, the reply has one call at most.")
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
        if self.must_call and not self.callable_tools:
            raise ChatError(f"tool_choice {self.tool_choice!r} names none of the request's tools.", "tool_choice")

    @property
    def callable_tools(self) -> list[Mapping[str, Any]]:
        """The functions that `tool_choice` leaves."""
        functions = [tool.get("function", tool) for tool in self.tools or ()]
        named = [each for each in functions if isinstance(each, Mapping) and isinstance(each.get("name"), str)]
        match self.tool_choice:
            case {"function": {"name": name}}:
                return [each for each in named if each["name"] == name]
        return named if self.tool_choice in ("auto", "required") else []

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def enforces_calls(self) -> bool:
        is_strict = any(each.get("strict") for each in self.callable_tools)
        return bool(self.callable_tools) and (self.must_call or is_strict or not self.parallel_tool_calls)


_USUAL = ChatOptions()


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
                text = self.prompt(self.read(messages), options)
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
        return self.prompt(self.read(messages), options)

    def read(self, messages: Any) -> Messages:
        """Check a conversation, and give it the shapes that the template reads."""
        if not (self._source or self._tokenizer.chat_template):
            raise ChatError("This tokenizer has no chat template. Pass a plain prompt, or set tokenizer_path.")
        if not isinstance(messages, list | tuple) or not messages:
            raise ChatError("messages must be a list with at least one message.")
        return [self._adapt(self._message(each, f"messages[{index}]")) for index, each in enumerate(messages)]

    def prompt(self, messages: Messages, options: ChatOptions, report: Callable[[str], None] = warn) -> str:
        """The text up to where the model's answer starts, for what `read` gave. `report` hears of an allowed loss."""
        if clashes := ", ".join(sorted(self._reserved.intersection(options.chat_template_kwargs or ()))):
            message = f"chat_template_kwargs holds template variables only, and cannot set {clashes}."
            raise ChatError(message, "chat_template_kwargs")
        prompt = self._apply(messages, options)
        if lost := self._lost_text(messages, options) or self._lost_option(messages, options, prompt):
            if not options.allow_dropped_parts:
                advice = "Leave it out, or set allow_dropped_parts."
                raise ChatError(f"The chat template ignores {lost}. {advice}", re.split(r"\W", lost)[0])
            report(f"The chat template ignores {lost}.")
        return prompt

    def _lost_text(self, messages: Messages, options: ChatOptions) -> str | None:
        """Templates trim and escape texts, and texts repeat. So each is looked for by a mark of its own."""
        places: dict[str, str] = {}

        def marked(value: Any, place: str, message: Message) -> Any:
            if isinstance(value, Mapping):
                return {key: marked(each, f"{place}.{key}", message) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return [marked(each, f"{place}[{index}]", message) for index, each in enumerate(value)]
            # A result's place tells which call it answers, and some templates show a call without the words around it.
            spare = ".name" if message["role"] == "tool" else ".content" if message.get("tool_calls") else None
            if not (isinstance(value, str) and value.strip() and _SHOWN.fullmatch(place)) or (spare and spare in place):
                return value
            places[mark := f"~{len(places)}~"] = place
            return mark if message["role"] == "assistant" else value.rstrip() + mark  # an answer may be all reasoning

        copies = [marked(each, f"messages[{index}]", each) for index, each in enumerate(messages)]
        shown = set(re.findall(r"~\d+~", self._apply(copies, options)))
        return next((place for mark, place in places.items() if mark not in shown), None)

    def _lost_option(self, messages: Messages, options: ChatOptions, prompt: str) -> str | None:
        if options.tools and self._try(messages, replace(options, tools=None, tool_choice="auto")) == prompt:
            return "tools"
        if options.documents and self._try(messages, replace(options, documents=None)) == prompt:
            return "documents"
        for name, value in (options.chat_template_kwargs or {}).items():
            source = self._tokenizer.get_chat_template(self._source, options.tools or None)
            if value is not None and name not in _variables_of(source):
                return f"chat_template_kwargs.{name}"
        is_closed = not (options.add_generation_prompt or options.continue_final_message)
        if is_closed and self._always_opens_answer:
            opened = self._try(messages, replace(options, add_generation_prompt=True))
            return "add_generation_prompt, and always opens a new answer" if opened == prompt else None
        return None

    def _apply(self, messages: Messages, options: ChatOptions) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=options.tools or None,
                documents=options.documents or None,
                chat_template=self._source,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                tokenize=False,
                **{**self._defaults, **(options.chat_template_kwargs or {})},
            )
        except Exception as error:  # a template is the checkpoint's own program, and may raise anything
            roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in messages))
            raise ChatError(f"The chat template refused these messages: {error} (Their roles: {roles}.)") from error

    def _try(self, messages: Messages, options: ChatOptions = _USUAL) -> str:
        try:
            return self._apply(messages, options)
        except ChatError:
            return ""

    def _message(self, message: Any, where: str) -> Message:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ChatError(f"{where} must be an object with a role.")
        # Clients spell absent fields out, and templates ask only whether a key is there.
        message = {key: value for key, value in message.items() if key == "content" or value not in (None, [])}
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
        shown = self._try(_around(role, parts if as_parts else "probe"))
        return "probe" in shown and str(parts) not in shown

    @functools.cached_property
    def _knows_developer(self) -> bool:
        """It shows the message, and not just as it would any stranger's."""
        for before in ([], [_USER, _ANSWER]):
            shown, strangers = (self._try([*before, *_around(role, "probe")]) for role in ("developer", "stranger"))
            if "probe" in shown and shown != strangers:
                return True
        return False

    @functools.cached_property
    def _reads_text_arguments(self) -> bool:
        arguments = '{"probe":1}'
        return arguments in self._try(_around("tool", ".", arguments))

    @functools.cached_property
    def _always_opens_answer(self) -> bool:
        """Some templates have no generation prompt at all. Those write the same after an answer, whatever follows."""
        answered = [_USER, {**_ANSWER, "content": "probe"}]
        last, followed = (self._try(each).partition("probe")[2] for each in (answered, [*answered, _USER]))
        return not followed.startswith(last.rstrip())


@functools.lru_cache(maxsize=16)
def _variables_of(source: str) -> set[str]:
    """Those that a template reads. A value may well be its default, and so need not change the prompt."""
    plain = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", source)  # a tag of transformers' own
    return find_undeclared_variables(SandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))


def _around(role: str, content: Any, arguments: Any = None) -> list[Message]:
    """A short conversation with such a message in its usual place."""
    message = {"role": role, "content": content}
    if role == "tool":
        call = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": arguments or {}}}
        return [_USER, {**_ANSWER, "content": "", "tool_calls": [call]}, {**message, "tool_call_id": call["id"]}]
    if role == "assistant":
        return [_USER, message, _USER]
    return [message] if role == "user" else [message, _USER]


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
