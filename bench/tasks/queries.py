"""lm-eval's requests as the engine's. This needs the tokenizer and no weights."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.utils import postprocess_generated_text

from diffulex import SamplingParams, UsageError
from diffulex.config import Config
from diffulex.contract.errors import warn
from diffulex.contract.outputs import Output
from diffulex.text.chat import ChatTemplate, Messages
from diffulex.text.prompts import encode_gapped, encode_prompt, encode_text, with_bos

from ..config.settings import EvalOptions
from .likelihood import likelihood_params

DEFAULTS = {"max_tokens": 256, "temperature": 0.0, "top_p": None, "top_k": None}
"""lm-eval's conventions, for what neither the task nor the config sets."""

_LIMIT_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


@dataclass(frozen=True, eq=False)
class Query:
    instance: Instance
    prompt_ids: list[int]
    params: SamplingParams

    @property
    def generates(self) -> bool:
        return self.instance.request_type == "generate_until"


def describe(instance: Instance) -> str:
    return f"Document {instance.doc_id} of {instance.task_name}"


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
    until = task.get("until") or []
    return settings | {"stop": ([text for text in ([until] if isinstance(until, str) else until) if text], "task")}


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
                ignored |= instance.args[1].keys() - {*DEFAULTS, *_LIMIT_NAMES, "do_sample", "until"}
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
        options, limit = self._options, self._config.max_model_len
        if instance.request_type == "loglikelihood_rolling" or len(instance.args) != 2:
            raise UsageError("Only text generation and multiple choice are supported, not perplexity, images or audio.")
        if instance.request_type == "generate_until":
            ids, least = self._encode(instance.args[0]), 1
            settings = {name: value for name, (value, _) in generation_settings(instance.args[1], options).items()}
            if self._think_end is not None:  # a thought may hold a stop string, such as a blank line
                settings["stop"] = [stop for stop in settings["stop"] if stop in self._special_ids]
            params = SamplingParams(
                **settings,
                max_nfe=options.max_nfe,
                max_repetition_run=options.max_repetition_run,
                ignore_eos=options.ignore_eos,
                seed=seed,
                trace=options.trace,
            )
        else:
            ids, continuation = self._encode_pair(*instance.args)
            closing = tuple(self._frame(instance.args[0])[1])
            params = likelihood_params(self._config, continuation, options.mc_num, seed, closing)
            least = len(continuation) + len(closing)
        if len(ids) + least > limit:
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
        bos = self._tokenizer.bos_token_id
        return self._encode(prompt) or [self._tokenizer.eos_token_id if bos is None else bos], own

    def _tokens_after(self, before: str, text: str) -> list[int] | None:
        """None if the two merge."""
        start, whole = self._bare(before), self._bare(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else None
