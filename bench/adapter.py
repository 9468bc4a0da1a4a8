"""The engine as an lm-eval model."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from tqdm.auto import tqdm

from diffulex import Diffulex, UsageError
from diffulex.contract.outputs import Output

from .config.settings import EvalOptions
from .tasks.queries import Query, Translator, describe, for_lm_eval


class DiffulexLM(LM):
    """For `lm_eval.simple_evaluate(model=DiffulexLM(llm), ...)`. `options` are those of the `eval:` section.

    Without a `seed` among them, it follows lm-eval's `torch_random_seed`, as lm-eval's own models do.
    """

    def __init__(self, llm: Diffulex, **options: Any) -> None:
        super().__init__()
        if isinstance(llm, str):
            raise UsageError(f"DiffulexLM takes an engine, as in DiffulexLM(Diffulex({llm!r})).")
        self.llm = llm
        """The engine that answers."""
        self.translator = Translator(llm.config, llm.tokenizer, EvalOptions(**options))
        self._has_seed = "seed" in options
        self.seconds = 0.0
        """The wall time for which the engine has had work, less what a caller took while the engine stood still."""

    def stream(
        self, queries: Sequence[Query], after_step: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Query, Output]]:
        """Run all queries together, and give each as it ends, be it with an error."""
        options = self.llm.config.options
        runs_on = options.data_parallel_size > 1 or options.ray_address is not None  # replicas don't wait for `step`
        waiting: dict[int, Query] = {}
        windows: dict[Query, list[Output]] = {query: [] for query in queries}
        began = time.perf_counter()
        try:
            for query in queries:
                try:
                    for each in (query, *query.later_windows):
                        waiting[self.llm.add_request(each.prompt_ids, each.params, stream=False)] = query
                except UsageError as error:
                    raise UsageError(f"{describe(query.instance)}: {error}") from None
            while waiting:
                ended = [output for output in self.llm.step()[0] if output.is_finished and output.req_id in waiting]
                stepped = time.perf_counter()
                self.seconds += stepped - began
                after_step()
                for output in ended:
                    windows[query := waiting.pop(output.req_id)].append(output)
                    if len(windows[query]) > len(query.later_windows):
                        yield query, _joined(windows.pop(query))
                began = stepped if runs_on else time.perf_counter()
        finally:
            for req_id in waiting:
                self.llm.abort_request(req_id)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return self._answer(requests)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return self._answer(requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self._answer(requests)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.translator.render(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.llm.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return self.llm.tokenizer.name_or_path.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """The model and every effective option, which lm-eval stores with its results."""
        settings = {name: value for name, (value, _) in self.llm.config.settings().items()}
        return {"diffulex": {"model_path": self.llm.config.model.name, **settings}}

    def _answer(self, requests: list[Instance]) -> list[Any]:
        # lm-eval tells a model no seed. It seeds PyTorch, anew for each evaluation.
        queries, responses = self.translator.queries(requests, None if self._has_seed else torch.initial_seed()), {}
        for query, output in tqdm(self.stream(queries), total=len(queries), unit="req", disable=None):
            if output.error is not None:  # lm-eval would score an empty string as a wrong answer
                raise RuntimeError(f"{describe(query.instance)} failed. {output.error}")
            responses[query] = for_lm_eval(query.instance, self.translator.response(query, output))
            self.cache_hook.add_partial(query.instance.request_type, query.instance.args, responses[query])
        return [responses[query] for query in queries]


def _joined(windows: list[Output]) -> Output:
    """The log-likelihood and the cost of a whole text."""
    if len(windows) == 1 or any(each.error for each in windows):
        return max(windows, key=lambda each: each.error is not None)
    logprobs, greedy = zip(*(each.result for each in windows), strict=True)
    counts = ("prompt_tokens", "nfe", "steps", "positions_computed", "preemptions", "seconds")
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in windows) for name in counts}
    return dataclasses.replace(windows[0], result=(math.fsum(logprobs), all(greedy)), **sums)
