"""lm-eval's requests as the engine's. This needs the tokenizer and no weights."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import apply_template, get_rolling_token_windows, make_disjoint_window

from diffulex import SamplingParams, UsageError
from diffulex.config import Config
from diffulex.contract.errors import warn
from diffulex.contract.outputs import Output
from diffulex.contract.params import LOGIT_CONTROLS
from diffulex.text.chat import ChatTemplate, Messages
from diffulex.text.prompts import encode_gapped, encode_prompt, encode_text, with_bos

from ..config.settings import EvalOptions
from .likelihood import likelihood_params

DEFAULTS = {"max_tokens": 256, "temperature": 0.0, "top_p": None, "top_k": None}
"""lm-eval's conventions, for what neither the task nor the config sets."""

OWN_SETTINGS = ("suffix", "structured_outputs", "decoding_options")
"""Fields of `SamplingParams` that a task may set, for all of its questions or from a field of each."""

_LIMIT_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


@dataclass(frozen=True, eq=False)
class Query:
    instance: Instance
    prompt_ids: list[int]
    params: SamplingParams
    later_windows: tuple["Query", ...] = ()
    """Of a text whose perplexity is asked, and which doesn't fit the model at once."""

    @property
    def generates(self) -> bool:
        return self.instance.request_type == "generate_until"

    @property
    def asked(self) -> list[Any]:
        """The prompt, and the question's own settings if it has any."""
        own = (getattr(self.params, name, None) for name in OWN_SETTINGS if self.generates)
        return [*self.prompt_ids, *(each for each in own if each is not None)]


def describe(instance: Instance) -> str:
    return f"Document {instance.doc_id} of {instance.task_name}"


def for_lm_eval(instance: Instance, response: Any) -> Any:
    """Of a whole text it wants the log-likelihood alone."""
    return response[0] if instance.request_type == "loglikelihood_rolling" else response


def generation_settings(task: Mapping[str, Any], options: EvalOptions) -> dict[str, tuple[Any, str]]:
    """From a task's `generation_kwargs`, the settings that apply, each with its source: eval, task or default."""
    own = {name: task.get(name) for name in DEFAULTS}
    own["max_tokens"] = next((task[name] for name in _LIMIT_NAMES if task.get(name) is not None), None)
    if task.get("do_sample") is False:
        own["temperature"] = 0.0
    elif task.get("do_sample") and own["temperature"] is None:
        own["temperature"] = 1.0
    sources = [("task", own), ("eval", vars(options))][:: 1 if options.prefer_task_settings else -1]
    settings = {
        name: next(
            ((values[name], source) for source, values in sources if values[name] is not None), (usual, "default")
        )
        for name, usual in DEFAULTS.items()
    }
    until, source = (task.get("until") or [], "task") if options.until is None else (options.until, "eval.until")
    settings["stop"] = [text for text in ([until] if isinstance(until, str) else until) if text], source
    settings |= {name: (task[name], "task") for name in OWN_SETTINGS if name in task}
    return settings | {name: (value, "eval") for name in LOGIT_CONTROLS if (value := vars(options)[name]) is not None}


def _for_question(name: str, value: Any, doc: Mapping[str, Any]) -> Any:
    """As for lm-eval's `doc_to_text`, a setting may be a field's name or a template. A mapping may be JSON text."""
    value = doc[value] if isinstance(value, str) and value in doc else _filled(value, doc)
    if name not in ("structured_outputs", "decoding_options"):
        return value
    try:
        return (json.loads(value) if value and isinstance(value, str) else _without_nulls(value)) or None
    except ValueError as error:
        raise UsageError(f"Its {name} is not valid JSON: {error}.") from None


def _filled(value: Any, doc: Mapping[str, Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _filled(each, doc) for key, each in value.items()}
    if not (isinstance(value, str) and "{{" in value):
        return value
    if (field := value.strip("{} ")) in doc:  # it keeps its type
        return doc[field]
    try:
        return apply_template(value, doc)
    except TemplateError as error:
        raise UsageError(f"The task's template {value!r} fails: {error}.") from None


def _without_nulls(value: Any) -> Any:
    """A table gives each row the keys of all rows."""
    if not isinstance(value, Mapping):
        return value
    return {key: _without_nulls(each) for key, each in value.items() if each is not None}


class Translator:
    def __init__(self, config: Config, tokenizer: Any, options: EvalOptions) -> None:
        self._config, self._tokenizer, self._options = config, tokenizer, options
        self._special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special_ids = {tokenizer.added_tokens_decoder[id].content: id for id in self._special}
        self._think_end = self._end_of_thought(options.think_end_token)
        framed: list[Any] = encode_gapped(tokenizer, ["", None], config.model.vocab_size)
        self._opening, self._closing = framed[: framed.index(None)], framed[framed.index(None) + 1 :]

    def render(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        """Without the generation prompt, the answer continues the last message."""
        variables = self._options.chat_template_kwargs or {}
        text = ChatTemplate(self._tokenizer).render(messages, variables=variables)
        if add_generation_prompt:
            return text
        return self._tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True, **variables)

    def queries(self, instances: Iterable[Instance], seed: int | None = None) -> list[Query]:
        """An instance that is listed several times is a task's repeat, and gets a new seed each time.

        `seed` stands in for that of the options.
        """
        seed = self._options.seed if seed is None else seed
        queries, repeats, ignored = [], Counter[int](), set[str]()
        for instance in instances:
            key = f"{seed} {instance.task_name} {instance.doc_id} {repeats[id(instance)]}"
            repeats[id(instance)] += 1
            try:
                # 48 bits survive any JSON reader. A question's choices share the seed, which steadies their ranking.
                queries.append(self._query(instance, int.from_bytes(hashlib.sha256(key.encode()).digest()[:6])))
            except UsageError as error:
                raise UsageError(f"{describe(instance)}: {error}") from None
            if queries[-1].generates:
                ignored |= instance.args[1].keys() - {*DEFAULTS, *OWN_SETTINGS, *_LIMIT_NAMES, "do_sample", "until"}
        if ignored:
            warn(f"These generation settings of the task have no effect here: {', '.join(sorted(ignored))}.")
        limit = self._config.max_model_len
        if cut := sum(len(query.prompt_ids) + query.params.max_tokens > limit for query in queries):
            warn(f"max_model_len {limit} leaves less than max_tokens for {cut} of {len(queries)} answers.")
        return queries

    def response(self, query: Query, output: Output) -> Any:
        """What lm-eval expects: text without special tokens, as from its own models, or (log-likelihood, is_greedy)."""
        if not query.generates:
            return output.result
        if self._think_end is not None:
            return self._after_thought(query, output)
        if self._special.isdisjoint(output.token_ids):
            return output.text
        decode = self._tokenizer.backend_tokenizer.decode
        # The last token may reach into a stop string.
        excess = decode(output.token_ids, skip_special_tokens=False)[len(output.text) :]
        text = decode(output.token_ids, skip_special_tokens=True).removesuffix(excess)
        for stop in query.params.stop or ():
            text = text.partition(stop)[0]
        return text

    def _end_of_thought(self, given: str | None) -> int | str | None:
        """Digits are a token's id, as in lm-eval. So is a special token, which the decoded text would not show."""
        if not given:
            return None
        if not given.isdecimal():
            return self._special_ids.get(given, given)
        if int(given) >= (size := self._config.model.vocab_size):
            raise UsageError(f"think_end_token is the token id {given}, and the vocabulary has {size} tokens.")
        return int(given)

    def _after_thought(self, query: Query, output: Output) -> str:
        ids, end = output.token_ids, self._think_end
        if end in ids:
            ids = ids[len(ids) - ids[::-1].index(end) :]
        text = self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True).lstrip()
        stops = generation_settings(query.instance.args[1], self._options)["stop"][0]
        return postprocess_generated_text(text, stops, end if isinstance(end, str) else None)

    def _query(self, instance: Instance, seed: int) -> Query:
        if instance.request_type == "loglikelihood_rolling":
            return self._windows(instance, seed)
        if len(instance.args) != 2:
            raise UsageError("Only text is supported, not images or audio.")
        if instance.request_type == "generate_until":
            return self._generation(instance, seed)
        return self._likelihood(instance, *self._encode_pair(*instance.args), seed)

    def _generation(self, instance: Instance, seed: int) -> Query:
        (prompt, asked), options = instance.args, self._options
        given = generation_settings(asked, options)
        settings = {
            name: value if source == "eval" else _for_question(name, value, instance.doc)
            for name, (value, source) in given.items()
        }
        if settings["max_tokens"] != given["max_tokens"][0] and isinstance(settings["max_tokens"], str):
            settings["max_tokens"] = max(1, len(self._bare(settings["max_tokens"])))  # as long as a field's text
        if self._think_end is not None:  # a thought may hold a stop string, such as a blank line
            settings["stop"] = [stop for stop in settings["stop"] if stop in self._special_ids]
        params = SamplingParams(
            **settings,
            max_nfe=options.max_nfe,
            max_repetition_run=options.max_repetition_run,
            ignore_eos=options.ignore_eos,
            seed=seed,
            trace=options.trace,
            compare_exact=options.compare_exact,
        )
        if params.decoding_options:
            self._config.strategy(None, params.decoding_options)  # refused before the weights are loaded
        if params.suffix is None:
            return self._fitting(instance, self._encode(prompt), params, 1)
        # The engine moves the closing tokens behind the suffix.
        ids = self._encode(prompt) + self._frame(prompt)[1]
        return self._fitting(instance, ids, params, params.max_tokens + len(self._bare(params.suffix)))

    def _likelihood(self, instance: Instance, ids: list[int], continuation: list[int], seed: int) -> Query:
        closing = tuple(self._frame(instance.args[0])[1])
        params = likelihood_params(self._config, continuation, self._options.mc_num, seed, closing)
        return self._fitting(instance, ids, params, len(continuation) + len(closing))

    def _windows(self, instance: Instance, seed: int) -> Query:
        """lm-eval's, which score each of the text's own tokens once. Each gets the tokenizer's frame."""
        (text,), opening = instance.args, self._encode("")
        size = self._config.max_model_len - 1 - len(opening) - len(self._frame(text)[1])
        windows = map(make_disjoint_window, get_rolling_token_windows(self._bare(text), -1, max(size, 1), 1))
        queries = [
            self._likelihood(instance, opening + before if index else opening or self._start(), own, seed + index)
            for index, (before, own) in enumerate(windows)
        ]
        if not queries:
            raise UsageError("Its text is empty.")
        return replace(queries[0], later_windows=tuple(queries[1:]))

    def _fitting(self, instance: Instance, ids: list[int], params: SamplingParams, least: int) -> Query:
        if len(ids) + least > (limit := self._config.max_model_len):
            raise UsageError(
                f"Its prompt of {len(ids)} tokens leaves no room for the answer within max_model_len {limit}. "
                "Raise engine.max_model_len or lower eval.num_fewshot."
            )
        return Query(instance, encode_prompt(self._tokenizer, ids, self._config.model.vocab_size), params)

    def _frame(self, text: str) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text, unless a template or the text itself sees to that."""
        bos, options = self._tokenizer.bos_token, self._options
        if options.add_bos_token is False or options.apply_chat_template or (bos and text.startswith(bos)):
            return [], []
        return self._opening, self._closing

    def _bare(self, text: str) -> list[int]:
        return encode_text(self._tokenizer, text, add_special_tokens=False)

    def _encode(self, text: str) -> list[int]:
        """A prompt is not closed, since its answer goes on with it."""
        options, ids = self._options, self._frame(text)[0] + self._bare(text)
        return with_bos(self._tokenizer, ids, if_missing=bool(options.add_bos_token), extra=options.extra_bos_token)

    def _encode_pair(self, context: str, choice: str) -> tuple[list[int], list[int]]:
        """As lm-eval splits them, where no token spans the cut: whitespace that ends the context goes to the choice."""
        prompt = context.rstrip()
        own = self._tokens_after(prompt, context[len(prompt) :] + choice)
        if own is None:
            # The prompt keeps its tokens, so that all choices follow the same ones. After a line break, a tokenizer
            # puts no space before the choice, as it may at the start of a text.
            splits = (self._tokens_after(before, choice) for before in (context, "\n", ""))
            prompt, own = context, next(each for each in splits if each is not None)
        if not own:
            raise UsageError(f"The choice {choice!r} adds no token to the prompt.")
        return self._encode(prompt) or self._start(), own

    def _start(self) -> list[int]:
        """What a first token follows, if the tokenizer puts nothing there."""
        bos = self._tokenizer.bos_token_id
        return [self._tokenizer.eos_token_id if bos is None else bos]

    def _tokens_after(self, before: str, text: str) -> list[int] | None:
        """None if the two merge."""
        start, whole = self._bare(before), self._bare(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else None
