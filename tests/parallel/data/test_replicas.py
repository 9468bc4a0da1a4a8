"""Routing and recovery, with real engines in threads in place of Ray's processes."""

import dataclasses
import itertools
import threading
from dataclasses import dataclass

import pytest

from diffulex import Forward, SamplingParams, Strategy, UsageError
from diffulex.bench.tasks.likelihood import likelihood_params
from diffulex.contract.outputs import Stats
from diffulex.parallel.data import link
from diffulex.parallel.data.messages import pack_job
from support import ROOT, answer, drain, load
from support.replicas import ThreadLink

pytestmark = pytest.mark.filterwarnings("ignore:Replica . has died")

PROMPTS = [[index + 1] * (3 + index) for index in range(8)]


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(link, "RayLink", ThreadLink)
    monkeypatch.setattr("diffulex.parallel.data.replica._REPORT_SECONDS", 0)
    started = []

    def start(size=2, **options):
        started.append(llm := load("sdar", data_parallel_size=size, **options))
        return llm, llm._backend._link

    yield start
    for llm in started:
        llm.exit()


@dataclass(frozen=True, kw_only=True)
class Scripted(Strategy):
    """Writes one token a forward."""

    needs_mask = False
    act: str = "count"

    def start(self, seq):
        seq.grow(seq.limit)

    def plan(self, seq, state):
        return Forward(0, seq.prompt_len, [seq.prompt_len] * seq.prompt_len, [0])

    def apply(self, seq, state, prediction):
        if self.act == "kill":
            raise SystemExit("poison")
        if self.act in ("result", "lock"):
            seq.finish({"sum": 3} if self.act == "result" else threading.Lock())
        seq.write(seq.first_masked, 60 + int(threading.current_thread().name) if self.act == "drift" else 70)

    def preempt(self, seq, state):
        pass


def scripted(act, max_tokens=4):
    return SamplingParams(max_tokens=max_tokens, decoding_strategy=Scripted, decoding_options={"act": act})


def step_until(llm, condition):
    """The live outputs, by id."""
    live = {}
    while not condition(live):
        live |= {output.req_id: output for output in llm.step()[0]}
    return live


def test_answers_traces_and_totals_are_those_of_one_engine(start):
    params = [SamplingParams(0.7, 24, seed=seed, trace=True) for seed in range(len(PROMPTS))]
    single, (llm, _) = load("sdar"), start(max_num_reqs=2)
    expected, outputs = single.generate(PROMPTS, params), llm.generate(PROMPTS, params)
    assert list(map(answer, outputs)) == list(map(answer, expected))
    for output, wanted in zip(outputs, expected, strict=True):
        assert [write[:4] for write in output.trace] == [write[:4] for write in wanted.trace]
    stats = llm.stats()
    assert stats == dataclasses.replace(single.stats(), num_pages=1024, steps=stats.steps)
    assert all(replica.stats.finished for replica in llm._backend._replicas)
    llm.reconfigure(device="cpu", dtype="float32", data_parallel_size=2, num_pages=9)
    assert llm.stats() == Stats(num_pages=18)


@pytest.mark.parametrize("limit", [{"max_num_reqs": 1}, {"num_pages": 1, "page_size": 1024}])
def test_short_requests_do_not_wait_behind_a_long_one(start, limit):
    llm, _ = start(**limit)
    prompt = [1] * 3
    long = llm.add_request(prompt, scripted("count", 500))
    short = [llm.add_request(prompt, scripted("count", 1)) for _ in range(8)]
    ended = step_until(llm, lambda live: all(each in live and live[each].is_finished for each in short))
    assert long not in ended or not ended[long].is_finished


def test_replicas_run_on_without_steps_and_no_token_goes_unreported(start):
    llm, _ = start()
    llm.add_request([1], scripted("count", 40))
    first = sum(output.new_tokens for output in llm.step()[0])
    while llm.stats().steps < 40:
        pass
    (output,) = llm.step()[0]
    assert (output.finish_reason, first + output.new_tokens) == ("length", 40)


def test_abort_frees_the_pages_and_ends_once(start):
    llm, _ = start(max_num_reqs=1)
    ids = [llm.add_request([1, 2], scripted("count", 500)) for _ in range(3)]
    live = step_until(llm, lambda live: len(live) == 2)
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.pages_in_use) == (2, 1, 2)
    assert all(map(llm.abort_request, ids)) and not any(map(llm.abort_request, ids))
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.pages_in_use, stats.finished) == (0, 0, 0, 3)
    assert stats.tokens == sum(len(output.token_ids) for output in live.values())
    assert [(output.req_id, output.finish_reason) for output in drain(llm)] == [(each, "aborted") for each in ids]
    assert llm.step() == ([], False)


@pytest.mark.slow
def test_a_rerun_repeats_an_unseeded_request(start):
    llm, threads = start()
    req_id = llm.add_request([1, 2, 3], SamplingParams(1, 200, ignore_eos=True, trace=True))
    output = step_until(llm, lambda live: req_id in live and live[req_id].token_ids)[req_id]
    threads.kill(0)
    seen = [list(output.token_ids)]
    while not llm.is_finished():
        seen += [list(each.token_ids) for each in llm.step()[0]]
    assert (output.finish_reason, len(output.token_ids), llm.stats().nfe) == ("length", 200, output.nfe)
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(seen))
    assert sorted(write.offset for write in output.trace if write.offset < 200) == list(range(200))


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_rerun_that_differs_never_rewrites_text_that_was_given(start, stream):
    llm, threads = start()
    llm.add_request([1], scripted("drift", 300), stream=stream)
    while not llm.stats().tokens:
        llm.step()
    threads.kill(0)
    (output,) = drain(llm)
    if stream:
        assert set(output.token_ids) == {60} and "did not repeat the text" in output.error
    else:
        assert (output.token_ids, output.error) == ([61] * 300, None)
    assert llm.stats().pages_in_use == 0


def test_a_request_that_kills_replicas_fails_alone(start):
    llm, _ = start(4)
    params = [scripted("kill"), *[scripted("count", 20)] * 7]
    poison, *others = llm.generate(PROMPTS, params)
    assert "3 replicas died under it" in poison.error and "poison" in poison.error
    assert [output.token_ids for output in others] == [[70] * 20] * 7
    assert llm.stats().num_pages == 512


def test_the_last_replica_dying_is_an_error_with_its_cause(start):
    llm, _ = start()
    with pytest.raises(RuntimeError, match=r"Every replica has died.*poison"):
        llm.generate([[1]], scripted("kill"))
    with pytest.raises(RuntimeError, match="Every replica has died"):
        llm.add_request([1])
    assert llm.is_finished()


def test_results_travel_and_one_that_cannot_fails_alone(start):
    llm, _ = start()
    good, bad = llm.generate([[1], [1]], [scripted("result"), scripted("lock")])
    assert good.result == {"sum": 3}
    assert bad.finish_reason == "error" and "cannot pickle" in bad.error


def test_a_strategy_that_cannot_travel(start):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    def carrying(value):
        return SamplingParams(decoding_strategy=type("Carrier", (Scripted,), {"cargo": value}))

    llm, _ = start()
    with pytest.raises(UsageError, match="Carrier can't be sent to a replica"):
        llm.add_request([1], carrying(threading.Lock()))
    bad, good = llm.generate([[1], [1]], [carrying(Unloadable()), scripted("count")])
    assert "can't load the strategy" in bad.error and good.token_ids == [70] * 4


def test_a_replicas_load_error_reaches_the_user(start):
    with pytest.raises(UsageError, match="Lower num_pages"):
        start(num_pages=1 << 40)


@pytest.mark.slow
def test_a_stuck_replica_holds_up_neither_stats_nor_the_other_replica(start, monkeypatch):
    llm, threads = start(max_num_reqs=1)
    send = threads.send
    with monkeypatch.context() as patch:
        patch.setattr(threads, "send", lambda index, message: index and send(index, message))
        stuck, _ = (llm.add_request([1, 2], scripted("count")) for _ in range(2))
        llm.step()
        assert llm.abort_request(stuck)
        assert llm.stats().num_pages == 2 * 512
        drain(llm)
    assert (llm.stats().finished, llm.stats().tokens) == (2, 4)


def test_a_strategy_among_anothers_options_travels_with_its_file():
    file = ROOT / "examples" / "entropy_bounded.py"
    llm = load("sdar", decoding_strategy=f"{file}:EntropyBounded")
    job = llm._intake([1, 2], likelihood_params(llm.config, [3], draws=1, seed=0))
    (sources,) = pack_job(job).files
    assert sources.path == file.resolve() and file.read_bytes() in [each.source for each in sources.files.values()]


def test_rollouts_come_back_from_the_replicas(start):
    its = SamplingParams(1.5, 12, n=3, seed=2, logprobs=2)
    for ours, theirs in zip(
        start()[0].generate(PROMPTS[:2], its), load("sdar").generate(PROMPTS[:2], its), strict=True
    ):
        assert (ours.completion_ids, ours.step_map) == (theirs.completion_ids, theirs.step_map)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-3) and len(ours.tail) == len(theirs.tail)


def test_activations_come_back_but_the_model_stays_there(start):
    llm, its = start()[0], SamplingParams(0, 4, output_attentions=[1])
    ours, theirs = (each.generate(PROMPTS[:1], its)[0].activations[-1] for each in (llm, load("sdar")))
    assert ours.positions == theirs.positions and ours.attentions[1].allclose(theirs.attentions[1])
    with pytest.raises(UsageError, match="replicas' processes"):
        _ = llm.model


@pytest.mark.filterwarnings("ignore:.*not trained for")
def test_stages_run_on_the_replicas(start):
    each = [SamplingParams(0, 8, decoding_strategy=name) for name in ("dllm_cache", "sparse_dllm", "d2_cache", "klass")]
    each += [SamplingParams(1, 8, seed=0, min_tokens=3, structured_outputs={"regex": "(ab|c)+"})]
    ours, theirs = (llm.generate(PROMPTS[:5], each) for llm in (start()[0], load("sdar")))
    assert [*map(answer, ours)] == [*map(answer, theirs)] and not any(output.error for output in ours)
