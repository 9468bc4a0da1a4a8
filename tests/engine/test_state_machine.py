"""Any order of add, step, abort and preempt keeps what docs/python.md says always holds."""

import math
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run

from diffulex import Output, SamplingParams, UsageError
from diffulex.strategies.block import BlockDiffusion
from support import EOS, MASK, answer, load, preempt, running
from support.pairs import ON_MODEL, params

pytestmark = pytest.mark.filterwarnings("ignore:.*not trained for")

STARTS = [[first, 250, 3, 99, 141, 58, 188, 7, 31, 200] for first in range(3)]
MOST_TOKENS, LARGEST_BLOCK = 12, 8
MOST_POSITIONS = len(STARTS[0]) + 3 + MOST_TOKENS + LARGEST_BLOCK
BRANCH_ROWS = {"sdar": 0, "fast-dllm-v2": MOST_POSITIONS - LARGEST_BLOCK}
"""Guidance runs the whole canvas again."""

prompts = st.builds(
    lambda start, length, tail: start[:length] + tail,
    st.sampled_from(STARTS),
    st.sampled_from([6, 1, 10]),
    st.lists(st.sampled_from([5, 77, MASK, EOS]), max_size=3),
)


class Faulty(BlockDiffusion):
    def denoise(self, seq, block, prediction):
        if seq.num_filled:
            raise KeyError("boom")
        super().denoise(seq, block, prediction)


@st.composite
def requests(draw, model):
    # dmax amplifies rounding, so it is promised no equality.
    variant = draw(st.sampled_from([*(name for name in ON_MODEL[model] if name != "dmax"), Faulty]))
    common = {
        "temperature": draw(st.sampled_from([0, 0.9])),
        "max_tokens": draw(st.sampled_from([MOST_TOKENS, 7, 2])),
        "ignore_eos": draw(st.sampled_from([True, False])),
        "seed": draw(st.integers(0, 3)),
    }
    if variant is Faulty:
        return draw(prompts), SamplingParams(decoding_strategy=Faulty, decoding_options={"block_size": 4}, **common)
    return draw(prompts), params(variant, **common)


@dataclass
class Open:
    """What a caller knows of a request that hasn't been given its ending."""

    prompt: list[int]
    params: SamplingParams
    alone: Output
    is_aborted: bool = False
    shown: tuple = ((), "")
    passed_by: Counter = field(default_factory=Counter)
    """The turns that each other request has had since this one's last."""


class Requests(RuleBasedStateMachine):
    def __init__(self, model, llm, solo, seen):
        super().__init__()
        self.model, self.llm, self.solo, self.seen = model, llm, solo, seen
        self.open, self.ended = {}, []

    @initialize(
        page_size=st.sampled_from([2, 1, 5]),
        room=st.sampled_from([1, 1.5, 4]),
        budget=st.sampled_from([6, 16, 4096]),
        max_num_reqs=st.sampled_from([8, 3]),
        caching=st.sampled_from([True, False]),
        data=st.data(),
    )
    def start(self, page_size, room, budget, max_num_reqs, caching, data):
        self.page_size, self.max_num_reqs, self.caching = page_size, max_num_reqs, caching
        self.llm.reconfigure(
            device="cpu",
            page_size=page_size,
            num_pages=math.ceil(room * MOST_POSITIONS / page_size) + -(-BRANCH_ROWS[self.model] // page_size),
            max_num_batched_tokens=budget,
            max_num_reqs=max_num_reqs,
            enable_prefix_caching=caching,
        )
        for _ in range(2):  # so that every run starts with a crowd
            self.add(data)

    @precondition(lambda self: len(self.open) < 6)
    @rule(data=st.data())
    def add(self, data):
        for prompt, its in data.draw(st.lists(requests(self.model), min_size=2, max_size=4)):
            req_id = self.llm.add_request(prompt, its)
            assert req_id not in [*self.open, *self.ended]
            self.open[req_id] = Open(prompt, its, self.solo.generate([prompt], its)[0])

    @rule()
    def add_what_can_never_fit(self):
        before = self.llm.stats()
        with pytest.raises(UsageError, match="can never fit"):
            self.llm.add_request([1], params("block", max_tokens=before.num_pages * self.page_size))
        assert self.llm.stats() == before

    @rule(count=st.sampled_from([3, 1, 8]))
    def step(self, count):
        for _ in range(count):
            before = running(self.llm)
            outputs = self.llm.step()[0]
            self.check_turns(before, [output for output in outputs if output.finish_reason != "aborted"])
            for output in outputs:
                self.check_output(output)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def abort(self, data):
        req_id = data.draw(st.sampled_from([*self.open, *self.ended[-1:]]))
        is_live = req_id in self.open and not self.open[req_id].is_aborted
        assert self.llm.abort_request(req_id) == is_live
        if is_live:
            self.open[req_id].is_aborted = True

    @precondition(lambda self: running(self.llm))
    @rule(data=st.data())
    def preempt(self, data):
        assert preempt(self.llm, data.draw(st.sampled_from(running(self.llm))))
        self.seen["preempted"] += 1

    @invariant()
    def requests_and_pages_are_accounted_for(self):
        stats, admitted = self.llm.stats(), running(self.llm)
        live = [req_id for req_id, request in self.open.items() if not request.is_aborted]
        assert set(admitted) <= set(live) and stats.running == len(admitted) <= self.max_num_reqs
        assert stats.running + stats.waiting == len(live)
        assert stats.finished == len(self.ended) + len(self.open) - len(live)
        assert self.llm.is_finished() == (not live)
        reach = [len(self.open[req_id].prompt) + self.open[req_id].params.max_tokens for req_id in admitted]
        assert stats.pages_in_use <= sum(-(-(end + LARGEST_BLOCK) // self.page_size) for end in reach)
        assert stats.pages_in_use + stats.pages_idle <= stats.num_pages

    def check_turns(self, before, outputs):
        turns = [output.req_id for output in outputs]
        assert turns or all(request.is_aborted for request in self.open.values()), "The step did nothing."
        after = running(self.llm)
        self.seen["evicted"] += any(req_id not in after and req_id not in turns for req_id in before)
        assert not before or before[0] in turns or after[:1] == before[:1], "The oldest was preempted."
        # A request gives up its turn to wait for a prefix that another is computing.
        computing = {self.open[req_id].prompt[0] for req_id in turns} if self.caching else ()
        for req_id, request in self.open.items():
            if req_id in turns or req_id not in before or req_id not in after or request.prompt[0] in computing:
                request.passed_by.clear()
                continue
            # One that was preempted joins the round again, as a newcomer.
            request.passed_by.update((output.req_id, output.preemptions) for output in outputs)
            assert max(request.passed_by.values()) == 1, f"Request {req_id} has waited more than a round."
            self.seen["waited"] += 1

    def check_output(self, output):
        request = self.open[output.req_id]  # so nothing follows an ending
        ids, text = request.shown
        assert output.token_ids[: len(ids)] == list(ids) and output.text.startswith(text)
        assert output.token_ids == request.alone.token_ids[: len(output.token_ids)]
        assert MASK not in output.token_ids or request.params.decoding_strategy == "autoregressive"
        request.shown = list(output.token_ids), output.text
        assert (output.finish_reason == "aborted") == request.is_aborted
        if output.is_finished:
            assert request.is_aborted or answer(output) == answer(request.alone)
            assert output.error is None or "Faulty is at fault" in output.error
            self.seen.update([output.finish_reason] + ["shared"] * (output.cached_tokens > 0))
            self.ended.append(output.req_id)
            del self.open[output.req_id]

    def teardown(self):
        try:
            for _ in range(1000):
                if self.open:
                    self.step(1)
                    self.requests_and_pages_are_accounted_for()
            assert not self.open and self.llm.stats().pages_in_use == 0
        finally:
            # After a failure, the next example must still find the engine empty.
            for req_id in self.open:
                self.llm.abort_request(req_id)
            self.llm.step()


@pytest.mark.slow
@pytest.mark.parametrize("model", ON_MODEL)
def test_any_order_of_calls(model):
    llm, solo, seen = load(model), load(model, enable_prefix_caching=False), Counter()
    run(
        seed(0)(lambda: Requests(model, llm, solo, seen)),
        settings=settings(
            max_examples=20, stateful_step_count=20, deadline=None, database=None, suppress_health_check=HealthCheck
        ),
    )
    assert {"length", "aborted", "error", "preempted", "evicted", "waited", "shared"} <= set(+seen), seen
