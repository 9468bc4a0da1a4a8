"""The runs that a strategy is put through."""

import dataclasses
import itertools
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffulex.check import tiny
from diffulex.check.witness import CheckFailed, Witness
from diffulex.config import Config, resolve_config
from diffulex.contract.errors import DiffulexWarning
from diffulex.contract.params import SamplingParams
from diffulex.engine.engine import Engine
from diffulex.engine.planes import Planes
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.engine.schedule.intake import Intake
from diffulex.engine.schedule.request import Request
from diffulex.loading import load_tokenizer
from diffulex.plugins import registry

Disturbance = Callable[[int, Request], bool]
"""Given a request and its place in the run: should it be preempted before the next step?"""


@dataclass
class Case:
    prompt: list[int | None]
    params: SamplingParams
    undisturbed: Request | None = None

    def __str__(self) -> str:
        drawing = f"temperature {self.params.temperature}" if self.params.temperature else "greedy"
        holes = f" with {self.prompt.count(None)} holes" if None in self.prompt else ""
        return f"a prompt of {len(self.prompt)} tokens{holes}, max_tokens {self.params.max_tokens}, {drawing}"


def check_strategy(strategy: str | type, **options: Any) -> list[str]:
    """Raise `CheckFailed` at the first step that breaks an invariant. Otherwise give the trials that were passed.

    `strategy` is a registered name, "file.py:Class" or a class, and `options` are its own.
    """
    return run_trials(strategy, {**options, "device": "cpu"})


def run_trials(strategy: str | type, options: dict[str, Any], every_kind: bool = True) -> list[str]:
    """`check_strategy` on the device that the options name, and on every kind of model that suits or on the first."""
    cls = registry.find_strategy(strategy)
    kinds = ["shifted"] if cls.needs_shift else ["unshifted", "shifted"][: None if every_kind else 1]
    passed: list[str] = []
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", DiffulexWarning)  # random weights were trained for nothing
        for kind in ["self-conditioned"] if cls.needs_self_conditioning else kinds:
            folder = Path(scratch, kind)
            tiny.write_checkpoint(kind, folder)
            config = resolve_config(str(folder), {**options, "decoding_strategy": strategy})
            passed += _Trials(f"{kind} model", config).run_all()
    return passed


class _Trials:
    def __init__(self, model: str, config: Config) -> None:
        self._model, self._config = model, config
        self._tokenizer = load_tokenizer(config.model)
        self._runner = DecoderRunner(config)
        self._block = vars(config.strategy()).get("block_size", tiny.BLOCK)

    def run_all(self) -> Iterator[str]:
        cases = self._cases()
        alone = [self._run_alone(case) for case in cases]
        yield f"{self._model}: alone"
        strategy, planes = self._config.strategy(), Planes(self._configured(page_size=1))
        sizes = [(strategy.extent(it.course.seq), strategy.branch_rows(it.course.seq)) for it in alone]
        longest = max(extent + rows + sum(planes.pages(strategy.planes, extent).values()) for extent, rows in sizes)
        trials: dict[str, tuple[list[Case], dict[str, Any]]] = {
            "in one batch": (cases[::-1], {"enable_prefix_caching": False}),
            "with split spans": (cases, {"enable_prefix_caching": False, "page_size": 3, "max_num_batched_tokens": 7}),
            "sharing prefixes": (cases * 2, {"page_size": 2, "max_num_reqs": 3}),
            "preempted once": (
                [cases[0]] * min(alone[0].output.steps, 48),
                {
                    "enable_prefix_caching": False,
                    "disturb": lambda i, r: (r.output.steps, r.output.preemptions) == (i + 1, 0),
                },
            ),
            "preempted at every step and in every rebuild": (
                cases[:2],
                {"page_size": 5, "max_num_batched_tokens": 3 * self._block, "disturb": _twice_a_step()},
            ),
            "with speculation": (cases, {"page_size": 5, "speculative_steps": 3}),
            "in a pool that fits one and a half requests": (cases, {"page_size": 1, "num_pages": longest * 3 // 2}),
        }
        for name, (chosen, settings) in trials.items():
            self._run(name, chosen, **settings)
            yield f"{self._model}: {name}"
        if strategy.swaps:  # its tokens may change then, but it must go on without what it has lost
            unknown = [Case(case.prompt, case.params) for case in cases[:2]]
            self._run(name := "after a change to the model", unknown, _twice_a_step(), may_swap=False)
            yield f"{self._model}: {name}"

    def _configured(self, **settings: Any) -> Config:
        options = dataclasses.replace(self._config.options, **{"num_pages": 4096, **settings})
        return dataclasses.replace(self._config, options=options)

    def _cases(self) -> list[Case]:
        """Prompts that end inside a block and on its edge. They share a start, and one quotes the mask and the EOS."""
        block, rng = self._block, random.Random(0)
        text: list[int | None] = [rng.randrange(tiny.NUM_LETTERS) for _ in range(3 * block + 3)]
        special = list[int | None](range(tiny.NUM_LETTERS, self._config.model.vocab_size))
        greedy = SamplingParams(0, 2 * block + 3, ignore_eos=True, seed=0, trace=True)
        sampled = dataclasses.replace(greedy, temperature=0.8, seed=1)
        gapped = [*text[:2], None, *text[: 2 * block], *[None] * (block + 1), *text[:3]]
        fills_holes = self._config.strategy().fills_holes
        return [
            Case(text[: block + 3], dataclasses.replace(greedy, max_tokens=5 * block)),  # enough to fill a window
            Case(text[: 2 * block], sampled),
            Case(text[:1], dataclasses.replace(greedy, max_tokens=block, ignore_eos=False)),
            Case(text[: block + 2] + text[::-1][:block] + special, dataclasses.replace(sampled, ignore_eos=False)),
            Case(text, dataclasses.replace(greedy, max_tokens=1)),
            *([Case(gapped, dataclasses.replace(greedy, max_tokens=gapped.count(None)))] if fills_holes else []),
        ]

    def _run(
        self, trial: str, cases: list[Case], disturb: Disturbance | None = None, may_swap: bool = True, **settings: Any
    ) -> list[Request]:
        engine = Engine(self._configured(**settings), self._tokenizer, self._runner)
        intake = Intake(engine.config, self._tokenizer, engine.num_pages, itertools.count())
        for case in cases:
            job = intake(case.prompt, case.params)
            job.strategy = Witness(
                inner=job.strategy, expected=case.undisturbed.course.state.steps if case.undisturbed else None
            )
            engine.add(job)
        requests = list(engine.requests.values())
        while engine.requests:
            for index, request in enumerate(requests):
                if disturb and request in engine.scheduler.running and disturb(index, request):
                    engine.scheduler.preempt(request, may_swap)
            for output in engine.step()[0]:
                if output.is_finished:
                    self._check_outcome(trial, cases[output.req_id], requests[output.req_id])
        return requests

    def _check_outcome(self, trial: str, case: Case, request: Request) -> None:
        output = request.output
        if output.error is not None:
            self._fail(trial, case, request, output.error)
        if case.undisturbed is not None:
            expected = case.undisturbed.output
            if (output.token_ids, output.steps) != (expected.token_ids, expected.steps):
                self._fail(trial, case, request, f"It ended with {output}, and undisturbed with {expected}.")

    def _run_alone(self, case: Case) -> Request:
        case.undisturbed = request = self._run("alone", [case], enable_prefix_caching=False)[0]
        if case.params.ignore_eos and len(request.output.token_ids) != case.params.max_tokens:
            self._fail("alone", case, request, f"It stopped after {len(request.output.token_ids)} tokens.")
        overhang = request.course.strategy.extent(request.course.seq) - request.course.seq.limit
        if overhang > request.course.state.widest_growth:
            self._fail("alone", case, request, f"Its extent lies {overhang} past the limit, which is over a block.")
        return request

    def _fail(self, trial: str, case: Case, request: Request, what: str) -> None:
        where = "At the start" if request.course.state is None else f"At step {request.course.state.current}"
        after = f", after {request.output.preemptions} preemptions" if request.output.preemptions else ""
        raise CheckFailed(f"{where}{after} ({self._model}, {trial}; {case}): {what}")


def _twice_a_step() -> Disturbance:
    """Preempt before each step, and again once the rebuild has begun."""
    counts: dict[tuple[int, int], int] = {}

    def disturb(index: int, request: Request) -> bool:
        key = index, request.output.steps
        counts[key] = counts.get(key, 0) + 1
        return counts[key] <= 2

    return disturb
