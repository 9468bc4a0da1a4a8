"""The Python interface."""

import itertools
import logging
import os
import sys
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

from torch import nn
from tqdm.auto import tqdm

from diffulex.config import Config, resolve_config
from diffulex.contract.errors import UsageError, warn
from diffulex.contract.outputs import Output, Outputs, Stats
from diffulex.contract.params import SamplingParams
from diffulex.delivery import Delivery
from diffulex.engine.engine import Backend, Engine
from diffulex.engine.run.keeper import Change, Forget, Sleep, Unload, Update
from diffulex.engine.schedule.intake import Intake, check_loaded
from diffulex.engine.schedule.job import Job
from diffulex.loading import load_tokenizer
from diffulex.loading.updates import Source, read_adapter, read_weights
from diffulex.parallel import start_backend
from diffulex.text.chat import ChatOptions, ChatTemplate, Messages
from diffulex.text.prompts import Prompt
from diffulex.text.replies import ReplyFormat
from diffulex.text.reply_formats import Parsers
from diffulex.turns import Turns

Params = SamplingParams | Sequence[SamplingParams] | None


class Diffulex:
    """A loaded model and the requests that run on it. Every method is safe to call from several threads.

    `model` is a Hub id, a folder, "demo", or a torch module that follows transformers' calling convention.
    `options` are the engine's and the strategy's, side by side.
    """

    config: Config
    """The resolved settings. `config.settings()` gives each option with its origin."""
    tokenizer: Any
    """The model's transformers tokenizer."""

    def __init__(self, model: str | os.PathLike[str] | nn.Module, **options: Any) -> None:
        if not isinstance(model, str | os.PathLike | nn.Module):
            raise UsageError(f"model must be a Hub id, a folder, a torch module or 'demo', not {model!r}.")
        self._turn = Turns()
        self._ids = itertools.count()
        self._started: Backend | None = None
        self._delivery = Delivery()
        self._adapters: list[str] = []
        self._is_updated = False
        self._source = model if isinstance(model, nn.Module) else os.fspath(model)
        self._load(resolve_config(self._source, options))

    @property
    def model(self) -> nn.Module:
        """The module that runs. Under tensor parallelism it is rank 0's share."""
        if not isinstance(backend := self._backend, Engine):
            raise UsageError("The model is in the replicas' processes. Leave out data_parallel_size and ray_address.")
        return backend.runner.lend_model()

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        progress_log_interval: float = 0.1,
    ) -> Outputs:
        """Answer strings or lists of ids, in order, each `n` times. If one of them is refused, none runs.

        By default a progress bar shows on a terminal. It is redrawn at most every `progress_log_interval` seconds.
        """
        began = time.perf_counter()
        if not isinstance(prompts, Iterable):
            raise UsageError(f"prompts must be a list of strings or of id lists, not {prompts!r}.")
        listed: list[Prompt] = [prompts] if isinstance(prompts, str) else list(prompts)
        intake = self._intake
        jobs = self._jobs(listed, sampling_params)
        ended: list[Output] = []
        hidden = None if use_tqdm is None else not use_tqdm
        try:
            with self._turn:
                if intake is not self._intake:  # another thread has reconfigured, and the jobs may no longer fit
                    jobs = self._jobs(listed, sampling_params)
                outputs = [self._add(job, ended) for job in jobs]
            with tqdm(total=len(jobs), unit="req", disable=hidden, mininterval=progress_log_interval) as bar:
                while len(ended) < len(jobs):
                    with self._turn:
                        if len(ended) < len(jobs):
                            self._step()
                    bar.update(len(ended) - bar.n)
        except BaseException:
            for job in jobs:
                self.abort_request(job.id)
            raise
        return Outputs(outputs, time.perf_counter() - began, self.tokenizer.decode)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        allow_dropped_parts: bool = False,
        reasoning_parser: Any = "auto",
        tool_call_parser: Any = "auto",
    ) -> Outputs:
        """Answer one conversation or a list of them, through the tokenizer's chat template.

        Each output's `message` is the reply with its reasoning and its tool calls set apart, and the parsers are those
        of `diffulex serve`. A text, tool or variable that the template ignores is refused by name.
        """
        several = isinstance(messages, Sequence) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        options = ChatOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            documents=documents,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            add_special_tokens=add_special_tokens,
            allow_dropped_parts=allow_dropped_parts,
        )
        parsers = Parsers(reasoning_parser=reasoning_parser, tool_call_parser=tool_call_parser)
        prompts = ChatTemplate(self.tokenizer, options.chat_template).encode_all(conversations, options)
        forms = [ReplyFormat(self.tokenizer, prompt, options, parsers) for prompt in prompts]
        each = [form.shaped(params) for form, params in zip(forms, _one_each(sampling_params, len(forms)), strict=True)]
        outputs = self.generate(prompts, each, use_tqdm)
        answers = (form for form, params in zip(forms, each, strict=True) for _ in range(params.n))
        for output, form in zip(outputs, answers, strict=True):
            output.message = form.message(output.text, output.finish_reason)
        return outputs

    def add_request(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        stream: bool = True,
        max_branch_rows: int | None = None,
        group: Hashable = None,
    ) -> int:
        """Queue one request for `step`, and give its id. Ids never repeat. Without `stream`, only its end is given.

        `max_branch_rows` refuses a request whose strategy may ask for more rows of branches in one step.
        Requests with an equal `group`, such as one client's, share one turn at the token budget, seats and pages.
        """
        params = SamplingParams() if sampling_params is None else sampling_params
        job = (intake := self._intake)(prompt, params, stream, group)
        if max_branch_rows is not None and job.branch_rows > max_branch_rows:
            raise UsageError(
                f"The branches of {job.strategy_name} would take up to {job.branch_rows} rows in each step, and "
                f"max_branch_rows is {max_branch_rows}. Ask for fewer branches or fewer tokens."
            )
        with self._turn:
            if intake is not self._intake:
                job = self._intake(prompt, params, stream, group)
            self._add(job)
        return job.id

    def step(self) -> tuple[list[Output], bool]:
        """Run one forward, if there is work.

        Gives the requests from `add_request` that advanced or ended since the last call, and whether the forward was
        some request's first. Each ending is given exactly once.
        """
        with self._turn:
            is_prefill = self._step()
            return self._delivery.collect(), is_prefill

    def abort_request(self, req_id: int) -> bool:
        """End a request and free its pages. False if it had ended already. The next `step` gives its output."""
        with self._turn:
            return self._abort(req_id)

    def is_finished(self) -> bool:
        """Whether no request is queued or running, and `step` has given every answer that wasn't aborted."""
        with self._turn:
            return self._delivery.is_done()

    def stats(self) -> Stats:
        """A snapshot of the load and the totals."""
        with self._turn:
            return self._backend.stats()

    def reconfigure(self, *, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """Become `Diffulex(model, **options)`, with an empty cache and fresh stats. Weights stay loaded if they can.

        Weights that stay keep their updates and their named adapters. A warning says when those are lost.
        """
        source = self._source if model is None else os.fspath(model)
        config = resolve_config(source, options)
        with self._turn:
            self._require_idle("reconfigure")
            self._load(config)
            self._source = source

    @property
    def adapters(self) -> list[str]:
        """The names of the loaded adapters."""
        return list(self._adapters)

    def load_adapter(self, name: str, source: str | os.PathLike[str] | nn.Module) -> None:
        """Make a LoRA available as `SamplingParams(adapter=name)`. `source` is a Hub id, a folder or a peft model."""
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"An adapter's name must be a non-empty string, not {name!r}.")
        weights = read_weights(source, self.config.model, "adapter")
        if weights.adapter is None:
            raise UsageError(f"{weights.owner} is not an adapter. Give a peft model, or the folder that it saved.")
        with self._turn:
            if name in self._adapters:
                raise UsageError(f"An adapter named {name!r} is loaded already. Use update_weights, or unload it.")
            self._backend.change(Update(weights, name))
            self._adapters.append(name)
            self._renew_intake()

    def unload_adapter(self, name: str) -> None:
        """Free an adapter that no open request uses."""
        with self._turn:
            check_loaded(name, self._adapters)
            if users := [each for each in self._delivery.open.values() if each.adapter == name]:
                raise UsageError(f"Cannot unload the adapter {name!r} while {len(users)} of its requests are open.")
            self._backend.change(Unload(name))
            self._adapters.remove(name)
            self._renew_intake()

    def update_weights(self, source: Source, adapter: str | None = None) -> None:
        """Write new weights in place, and empty the prefix cache. Nothing is written unless every tensor fits.

        `source` is a folder, a Hub id, a transformers or peft model, or any subset of (checkpoint name, tensor) pairs.
        It goes to the named `adapter`. Without one, a LoRA goes to the engine's own adapter, and the rest to the base.
        """
        weights = read_weights(source, self.config.model, "checkpoint" if adapter is None else "adapter")
        with self._turn:
            self._require_idle("update the weights")
            if adapter is not None:
                check_loaded(adapter, self._adapters)
            self._backend.change(Update(weights, adapter))
            self._is_updated = True

    def reset_prefix_cache(self) -> bool:
        """Forget all K/V, after a change to the model that the engine can't see. Open requests compute theirs again.

        It sees hooks, replaced modules and parameters that PyTorch changes in place. As in vLLM, True means success.
        """
        with self._turn:
            self._backend.change(Forget())
        return True

    def sleep(self) -> None:
        """Lend the device's memory to a trainer: drop the K/V and the graphs, and move a GPU's weights to the host.

        Weights can be updated meanwhile. Requests are refused until `wake_up`.
        """
        self._set_asleep(True)

    def wake_up(self) -> None:
        """Take the memory back. If there is too little, this can be called again once some has been freed."""
        self._set_asleep(False)

    def exit(self) -> None:
        """Abort what is open and release the model. It may be called again."""
        with self._turn:
            try:
                for req_id in list(self._delivery.open):
                    self._abort(req_id)
            finally:
                self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.exit()

    @property
    def _backend(self) -> Backend:
        if self._started is None:
            raise UsageError("This engine has exited.")
        return self._started

    def _load(self, config: Config) -> None:
        tokenizer = load_tokenizer(config.model)
        if self._started is not None and self._keeps_base(config):
            try:
                self._started.reconfigure(config, tokenizer)
            except BaseException:
                self._close()  # its old pool is gone
                raise
        else:
            if self._started is not None and (self._is_updated or self._adapters):
                warn("These settings load the weights anew, without their updates and their named adapters.")
            self._close()
            self._started = start_backend(config, tokenizer)
            _announce(config, self._started)
        self.config, self.tokenizer = config, tokenizer
        self._renew_intake()

    def _keeps_base(self, config: Config) -> bool:
        """Whether the loaded weights serve the config. That may take a swap of the engine's own adapter."""
        if not config.shares_base_with(self.config):
            return False
        if (own := config.model.adapter) != self.config.model.adapter:
            swap: Change = Unload(None) if own is None else Update(read_adapter(own))
            try:
                self._backend.change(swap)
            except UsageError:  # One of the two is merged, or the new one has a fault that loading will name.
                return False
        return True

    def _renew_intake(self) -> None:
        self._intake = Intake(self.config, self.tokenizer, self._backend.num_pages, self._ids, self._adapters)

    def _require_idle(self, action: str) -> None:
        if self._delivery.open:
            raise UsageError(f"Cannot {action} while {len(self._delivery.open)} requests are open.")

    def _set_asleep(self, asleep: bool) -> None:
        with self._turn:
            if asleep != (self._backend.num_pages == 0):
                self._require_idle("sleep")
                self._backend.change(Sleep(asleep))
                self._renew_intake()

    def _close(self) -> None:
        backend, self._started = self._started, None
        self._adapters, self._is_updated = [], False
        if backend is not None:
            backend.close()

    def _jobs(self, prompts: list[Prompt], params: Params) -> list[Job]:
        each, jobs = _one_each(params, len(prompts)), []
        for index, (prompt, its_params) in enumerate(zip(prompts, each, strict=True)):
            try:
                jobs += self._intake.answers(prompt, its_params)
            except UsageError as error:
                raise UsageError(f"Prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
        return jobs

    def _add(self, job: Job, ended: list[Output] | None = None) -> Output:
        return self._delivery.expect(job, self._backend.add(job), ended)

    def _step(self) -> bool:
        outputs, is_prefill = self._backend.step()
        self._delivery.report(outputs)
        return is_prefill

    def _abort(self, req_id: int) -> bool:
        if req_id not in self._delivery.open:
            return False
        self._backend.abort(req_id)
        self._delivery.report([self._delivery.open[req_id].output])
        return True


def _one_each(params: Params, count: int) -> Sequence[SamplingParams]:
    each = params if isinstance(params, Sequence) else [SamplingParams() if params is None else params] * count
    if len(each) != count:
        raise UsageError(f"There are {count} prompts but {len(each)} SamplingParams. Give one, or one each.")
    if strays := [its for its in each if not isinstance(its, SamplingParams)]:
        raise UsageError(f"Expected SamplingParams, not {type(strays[0]).__name__}.")
    return each


def _announce(config: Config, backend: Backend) -> None:
    """Printed, since a log record would be lost on the many who don't set logging up. The logger can silence it."""
    if logging.getLogger("diffulex").level <= logging.INFO:
        model, strategy = config.model, config.settings()["decoding_strategy"][0]
        alignment = "shift" if config.strategy().needs_shift else model.alignment
        how = f"family {model.family}, strategy {strategy}, alignment {alignment}"
        print(f"Diffulex runs {model.name!r} ({how}) on {backend.description}.", file=sys.stderr)
