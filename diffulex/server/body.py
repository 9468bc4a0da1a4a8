"""Reads a request's JSON, within limits that keep it cheap for everyone else."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from diffulex.contract.errors import UsageError, advice, unknown
from diffulex.contract.options import Checked, Option, option, options_of
from diffulex.contract.params import PYTHON_ONLY, SamplingParams, each_answer
from diffulex.plugins import registry
from diffulex.server.encoding import DEEPEST, is_within
from diffulex.server.errors import HttpError, invalid
from diffulex.server.service import Order, Service
from diffulex.text.chat import ChatOptions
from diffulex.text.constraints import automaton_of
from diffulex.text.replies import ReplyFormat

_MOST_FIELDS = 128
_LARGE = ("stop", "structured_outputs", "tools", "documents", "chat_template_kwargs")
"""Fields that have limits of their own, in place of `max_option_bytes`."""
MODEL = Option("model", str, None, True, (), "One of /v1/models. A server without adapters takes any name.")
ADD_SPECIAL_TOKENS = Option("add_special_tokens", bool, True, False, (), "Add those of the tokenizer, such as a BOS.")
SUFFIX = options_of(SamplingParams)["suffix"]


@dataclass(frozen=True, kw_only=True)
class Delivery(Checked):
    """The fields that every route takes beside those of `SamplingParams`."""

    stream: bool = option(False, "Answer with server-sent events.")
    timeout: float | None = option(None, "Seconds until the request is ended, within the server's limit.", low=0.001)
    user: str | None = option(None, "Not used.")


def sampling_options(service: Service) -> dict[str, Option]:
    """Those that every route takes. /v1 reads `n` and `logprobs` itself."""
    declared = _with_defaults(SamplingParams, service.defaults.sampling)
    most = service.options.max_speculative_steps
    declared["speculative_steps"] = dataclasses.replace(declared["speculative_steps"], high=most)
    declared["top_k"] = dataclasses.replace(declared["top_k"], low=-1)  # vLLM's clients write -1 for off
    by_route = ("n", "logprobs", "suffix", "adapter")
    return {name: each for name, each in declared.items() if name not in (*PYTHON_ONLY, *by_route)}


def chat_options(service: Service) -> dict[str, Option]:
    return _with_defaults(ChatOptions, {"allow_dropped_parts": service.options.allow_dropped_parts})


def _with_defaults(cls: type, defaults: Mapping[str, Any]) -> dict[str, Option]:
    declared = dict(options_of(cls))
    return declared | {name: dataclasses.replace(declared[name], default=value) for name, value in defaults.items()}


class Body:
    """A route takes its fields out one by one, and decides about those that are left. A null is an absent field."""

    def __init__(self, raw: bytes, service: Service) -> None:
        service.require_ready()
        self._service, self._encoder, self._limits, self.size = service, service.encoder, service.options, len(raw)
        # Parsing holds up every thread, for a time that grows with the values. No request that fits has this many.
        most = self._limits.max_prompts * self._encoder.config.max_model_len + self._limits.max_chat_values
        if len(raw) > most and max(raw.count(mark) for mark in (b",", b"[", b"{")) > most:
            raise UsageError(f"The request is too long: it has over {most} commas or brackets.")
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise HttpError("malformed_body", f"The body is not valid JSON: {error}") from None
        if not isinstance(fields, dict) or len(fields) > _MOST_FIELDS:
            raise HttpError("malformed_body", f"The body must be a JSON object of at most {_MOST_FIELDS} fields.")
        self.left: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
        self._known: set[str] = set()
        self._pattern_field = "structured_outputs"

    def take_bulk(self, name: str) -> Any:
        """A field that may be large. The caller bounds it."""
        self._known.add(name)
        return self.left.pop(name, None)

    def take(self, name: str) -> Any:
        return self._bounded(name, self.take_bulk(name))

    def _bounded(self, name: str, value: Any) -> Any:
        most = self._limits.max_option_bytes
        if not is_within(value, most) or len(json.dumps(value)) > most:
            raise invalid(name, f"{name} is over the limit of {most} bytes or {DEEPEST} levels of JSON.")
        return value

    def take_option(self, declared: Option) -> Any:
        value = self.take(declared.name)
        try:
            parsed = declared.default if value is None else declared.parse(value)
        except UsageError as error:
            raise HttpError("malformed_body" if declared.kind else "invalid_request", str(error), error.field) from None
        return self._bounded(declared.name, parsed) if declared.members else parsed  # it may have come as JSON text

    def read_response_format(self) -> None:
        """OpenAI's way to give `structured_outputs`."""
        match self._chat_input("response_format"):
            case None | {"type": "text"}:
                return
            case {"type": "json_object"}:
                schema = {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                pass
            case _:
                kinds = "text, json_object, or json_schema with a schema in json_schema.schema"
                raise invalid("response_format", f"The type of response_format must be {kinds}.")
        if "structured_outputs" in self.left:
            raise invalid("response_format", "Send either response_format or structured_outputs.")
        self.left["structured_outputs"], self._pattern_field = {"json": schema}, "response_format"

    def delivery(self) -> Delivery:
        return Delivery(**{name: self.take_option(declared) for name, declared in options_of(Delivery).items()})

    def refuse_rest(self, neutral: Mapping[str, Iterable[Any]]) -> None:
        """`neutral` lists fields that are not supported, each with the values that ask for nothing."""
        for name in list(self.left):
            if name not in neutral:
                if name in options_of(type(self._encoder.config.strategy())):
                    raise invalid(name, f"{name} is an option of the strategy, and goes inside decoding_options.")
                raise invalid(name, f"The field {name[:100]!r} is not supported. {advice(name[:100], self._known)}")
            value = self.take(name)
            # 0 equals False in Python, but not in JSON.
            if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral[name]):
                raise invalid(name, f"The field {name!r} is not supported, and cannot be {json.dumps(value)}.")

    def prompt_order(
        self, prompts: list[Any], delivery: Delivery, copies: int = 1, logprobs: int | None = None
    ) -> Order:
        if len(prompts) * copies > self._limits.max_prompts:
            asked = f"{len(prompts)} prompts" + f" times n = {copies}" * (copies > 1)
            raise invalid("prompt", f"{asked} are over the limit of {self._limits.max_prompts} in one request.")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise HttpError("malformed_body", "prompt must be a string or a list of token ids.", "prompt")
        special = self.take_option(ADD_SPECIAL_TOKENS)
        if not isinstance(suffix := self.take_bulk(SUFFIX.name), str | None):
            raise HttpError("malformed_body", "suffix must be a string.", SUFFIX.name)
        encode = functools.partial(self._encoder.prompts, prompts, special, suffix or "")
        return self._order(lambda params: encode(params.max_tokens), len(prompts), delivery, copies, logprobs)

    def chat_order(
        self, messages: Any, options: ChatOptions, delivery: Delivery, copies: int = 1, logprobs: int | None = None
    ) -> Order:
        if copies > self._limits.max_prompts:
            raise invalid("n", f"n = {copies} is over the limit of {self._limits.max_prompts} in one request.")
        if self.take_bulk(SUFFIX.name) not in (None, ""):
            raise invalid(SUFFIX.name, "A chat takes no suffix. Send the text to /v1/completions.")
        return self._order(lambda _: [self._encoder.chat(messages, options)], 1, delivery, copies, logprobs, options)

    def chat_options(self) -> ChatOptions:
        source = self._template()
        values = {
            name: self._chat_input(name) if name in _LARGE else self.take_option(declared)
            for name, declared in chat_options(self._service).items()
        }
        values["chat_template"] = source
        return ChatOptions(**values)

    def _chat_input(self, name: str) -> Any:
        """Bounded before its option checks it item by item."""
        value, most = self.take_bulk(name), self._limits.max_chat_values
        if isinstance(value, str) or not is_within(value, most):
            limit = f"the limit of {most} values and {DEEPEST} levels"
            raise invalid(name, f"{name} must be a list or an object within {limit} of JSON.")
        return value

    def _template(self) -> str | None:
        """A template is a program. Jinja's sandbox keeps it from the machine, but bounds neither time nor memory."""
        source, own = self.take_bulk("chat_template"), self._encoder.tokenizer.chat_template
        if source is not None and not isinstance(source, str):
            raise invalid("chat_template", "chat_template must be a string.")
        is_own = source in own if isinstance(own, dict) else source == own
        if not (source is None or is_own or self._limits.trust_request_chat_template):
            raise invalid("chat_template", "chat_template needs a server started with --trust-request-chat-template.")
        return source

    def _order(
        self,
        encode: Callable[[SamplingParams], list[Any]],
        count: int,
        delivery: Delivery,
        copies: int,
        logprobs: int | None,
        chat: ChatOptions | None = None,
    ) -> Order:
        params, limit = dataclasses.replace(self._params(), n=copies, logprobs=logprobs), self._limits.request_timeout
        answers, tokenizer = each_answer(params), self._encoder.tokenizer

        def shape(prompts: Sequence[Sequence[int | None]]) -> list[SamplingParams]:
            """Intake then finds the automaton in the cache, and doesn't hold up the engine's thread for it."""
            try:
                own = params if chat is None else ReplyFormat(tokenizer, prompts[0], chat, self._limits).shaped(params)
                for has_holes in {None in prompt for prompt in prompts} if own.structured_outputs else ():
                    automaton_of(tokenizer, self._encoder.config.model, own, has_holes)
            except UsageError as error:
                raise invalid(self._pattern_field if params.structured_outputs else "tools", str(error)) from None
            return each_answer(own) * count

        return Order(
            lambda: [prompt for prompt in encode(params) for _ in answers],
            answers * count,
            copies,
            min(delivery.timeout or limit, limit),
            self.size,
            shape=shape if params.structured_outputs or (chat and chat.enforces_calls) else None,
        )

    def _params(self) -> SamplingParams:
        declared = sampling_options(self._service)
        values = {name: self.take_option(each) for name, each in declared.items() if name not in _LARGE}
        if values["top_k"] == -1:
            values["top_k"] = 0
        given = self._chat_input("structured_outputs")
        pattern = declared["structured_outputs"].default if given is None else given
        self._check_strategy(values["decoding_strategy"], values["decoding_options"] or {})
        return SamplingParams(**values, stop=self._stop(), structured_outputs=pattern, adapter=self._adapter())

    def _check_strategy(self, name: Any, options: Mapping[str, Any]) -> None:
        """A client names no file: neither a strategy's, which the engine would run, nor one for it to open."""
        if name is not None and name not in registry.strategy_names():
            raise unknown("decoding_strategy", name, registry.strategy_names(), "decoding_strategy")
        declared = options_of(type(self._encoder.config.strategy()) if name is None else registry.find_strategy(name))
        if closed := [key for key in options if key in declared and not declared[key].from_clients]:
            message = f"Only the server's operator sets {closed[0]}, unless it is declared with from_clients=True."
            raise invalid("decoding_options", message)

    def _adapter(self) -> str | None:
        """Without adapters any name will do. With them, a mistyped one would get the base's answer unnoticed."""
        service = self._service
        if not service.adapters or (name := self.take_option(MODEL)) in (None, service.model_name):
            return None
        if name not in service.adapters:
            raise HttpError("not_found", str(unknown("model", name, [service.model_name, *service.adapters])), "model")
        return str(name)

    def _stop(self) -> list[str]:
        given = self.take_bulk("stop")
        stop = [] if given is None else given if isinstance(given, list) else [given]
        most, longest = self._limits.max_stop_strings, self._limits.max_stop_length
        if len(stop) > most or not all(isinstance(text, str) and 0 < len(text) <= longest for text in stop):
            raise invalid("stop", f"stop must be at most {most} strings, each of 1 to {longest} characters.")
        return stop
