"""Checks a request completely before anything is queued."""

import itertools
import operator
from collections.abc import Collection, Hashable
from typing import Any

from diffulex.config import Config
from diffulex.contract.engine_options import MAX_BLOCK_SIZE
from diffulex.contract.errors import UsageError
from diffulex.contract.params import SamplingParams, each_answer
from diffulex.contract.sequence import Sequence
from diffulex.contract.strategy import Strategy
from diffulex.engine.planes import Planes
from diffulex.engine.schedule import needs
from diffulex.engine.schedule.collecting import Collector
from diffulex.engine.schedule.constraint import Constraint
from diffulex.engine.schedule.controls import controls_of
from diffulex.engine.schedule.job import Job
from diffulex.plugins import registry
from diffulex.text.constraints import automaton_of
from diffulex.text.prompts import Prompt, encode_gapped, with_suffix


def require_infilling(strategy: Strategy[Any]) -> None:
    if not strategy.fills_holes:
        able = [name for name in registry.strategy_names() if registry.find_strategy(name).fills_holes]
        raise UsageError(
            f"The strategy {_name_of(strategy)} can't see what follows a gap, so it takes no suffix and no holes. "
            f"These can, on a model with full attention: {', '.join(able)}."
        )


def _name_of(strategy: Strategy[Any]) -> str:
    names = (name for name in registry.strategy_names() if registry.find_strategy(name) is type(strategy))
    return next(names, type(strategy).__name__)


def check_loaded(adapter: object, loaded: Collection[str]) -> None:
    if not isinstance(adapter, str) or adapter not in loaded:
        others = f"These are: {', '.join(map(repr, loaded))}." if loaded else "Give it to load_adapter first."
        raise UsageError(f"No adapter named {adapter!r} is loaded. {others}", field="adapter")


class Intake:
    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        num_pages: int,
        ids: "itertools.count[int]",
        adapters: Collection[str] = (),
    ) -> None:
        self._adapters = tuple(adapters)
        self._config = config
        self._tokenizer = tokenizer
        self._num_pages = num_pages
        self._ids = ids
        self._planes = Planes(config)
        self._default = config.strategy()
        self._seen = {config.decoding_strategy}

    def answers(self, prompt: Prompt, params: SamplingParams) -> list[Job]:
        """An unwatched job for each of the `n` answers. The prefix cache lets them share the prompt's K/V."""
        return [self(prompt, own, watched=False) for own in each_answer(params)]

    def __call__(self, prompt: Prompt, params: SamplingParams, watched: bool = True, group: Hashable = None) -> Job:
        if not isinstance(params, SamplingParams):
            raise UsageError(f"Expected SamplingParams, not {type(params).__name__}.")
        if not self._num_pages:
            raise UsageError("The engine is asleep. Call wake_up first.")
        if params.adapter is not None:
            check_loaded(params.adapter, self._adapters)
        model, max_len = self._config.model, self._config.max_model_len
        if params.n > 1:
            raise UsageError(
                f"add_request gives one id for one answer, so n can't be {params.n}. Use generate, or add the prompt "
                "once for each answer, with seed, seed + 1 and so on.",
                field="n",
            )
        if (params.logprobs or 0) >= model.num_tokens:
            raise UsageError(f"logprobs must be below the model's {model.num_tokens} tokens.", field="logprobs")
        strategy = self._strategy(params)
        ids = encode_gapped(self._tokenizer, prompt, model.vocab_size)
        if params.suffix is not None:
            ids = with_suffix(self._tokenizer, ids, min(params.max_tokens, max_len), params.suffix)
        if None in ids:
            self._check_holes(strategy, limit := len(ids))
        elif len(ids) >= max_len:
            raise UsageError(
                f"The prompt is too long: its {len(ids)} tokens leave no room within max_model_len {max_len}."
            )
        else:
            limit = min(len(ids) + params.max_tokens, max_len)
        seq = Sequence(ids, params, model, limit, model.mask_token_id if strategy.needs_mask else None)
        seq.tokenizer, seq.eos_token_id = self._tokenizer.backend_tokenizer, self._tokenizer.eos_token_id
        req_id = next(self._ids)
        key = req_id if group is None else (hash(group),)  # which, unlike any object, is equal to its copy in a replica
        job = Job(req_id, seq, strategy, type(strategy).__name__, key, watched)
        guesses = params.speculative_steps
        job.speculative_steps = self._config.options.speculative_steps if guesses is None else guesses
        try:
            job.extent, job.branch_rows = map(operator.index, (strategy.extent(seq), strategy.branch_rows(seq)))
        except UsageError:
            raise  # the strategy refuses this request
        except Exception as error:
            job.error = job.blame(error)
        if strategy.planes and not self._planes.fit:
            raise UsageError(f"{job.strategy_name} keeps planes, which need a model whose layers are all alike.")
        job.plane_pages, job.layers = self._planes.pages(strategy.planes, job.extent), len(model.architecture.layers)
        if params.compare_exact:
            job.speculative_steps = 0
        self._check_fit(job)
        job.controls = controls_of(seq)
        if params.structured_outputs is not None:
            job.constraint = self._constraint(seq, strategy)
        if params.output_hidden_states or params.output_attentions:
            job.collector = Collector(seq, strategy, job.extent, model.architecture)
            job.speculative_steps = 0  # most guesses are dropped, and their activations would be made for nothing
        return job

    def _constraint(self, seq: Sequence, strategy: Strategy[Any]) -> Constraint:
        if strategy.moves_tokens:
            message = f"The strategy {_name_of(strategy)} moves tokens, so it can't keep to structured_outputs."
            raise UsageError(message, field="structured_outputs")
        automaton = automaton_of(self._tokenizer, seq.model, seq.params, bool(seq.holes))
        return Constraint(automaton, seq, strategy.rewrites_all)

    def _check_holes(self, strategy: Strategy[Any], length: int) -> None:
        require_infilling(strategy)
        if length > self._config.max_model_len:
            raise UsageError(
                f"The prompt is too long: with its gaps it has {length} positions, over max_model_len "
                f"{self._config.max_model_len}."
            )

    def _check_fit(self, job: Job) -> None:
        needs.check_request(job.seq, job.extent)
        if job.extent > self._config.max_model_len + MAX_BLOCK_SIZE:
            raise UsageError(f"The last block would end at {job.extent}, over {MAX_BLOCK_SIZE} past max_model_len.")
        page_size, seq = self._config.options.page_size, job.seq
        private = job.branch_rows + job.extent * seq.params.compare_exact
        pages = -(-job.extent // page_size) + -(-private // page_size) + sum(job.plane_pages.values())
        beside = ", with their planes," if job.plane_pages else ", with their branches," * bool(private)
        if pages > self._num_pages:
            raise UsageError(
                f"The request can never fit: {seq.prompt_len} prompt tokens and up to {seq.limit - seq.prompt_len} new "
                f"ones{beside} need {pages} K/V pages, and the pool has "
                f"{self._num_pages}. Lower max_tokens or raise num_pages."
            )

    def _strategy(self, params: SamplingParams) -> Strategy[Any]:
        name = params.decoding_strategy
        if name is None and not params.decoding_options:
            return self._default
        strategy = self._config.strategy(name, params.decoding_options)
        if name is not None and name not in self._seen:
            self._seen.add(name)
            self._config.warn_if_untrained(name)
        return strategy
