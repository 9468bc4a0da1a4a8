"""What a step costs the host, counted and not timed."""

import cProfile
import gc
import pstats

from diffulex import SamplingParams
from support import engine_of, load


def test_a_step_takes_under_100_function_calls_for_each_request():
    """With the work of `diffulex speed`: blocks of 32 in 8 steps. Built-in functions count too."""
    llm = load(
        "sdar", block_size=32, steps_per_block=8, accept_threshold=None, max_num_batched_tokens=2**15, num_pages=1024
    )
    for index in range(128):
        llm.add_request([index, *range(31)], SamplingParams(0, 96, ignore_eos=True), stream=False)
    llm.step()
    profile, engine = cProfile.Profile(), engine_of(llm)
    engine.runner.forward = lambda batch: engine.runner.model.embed(batch.ids[batch.wanted])
    for _ in range(16):
        assert len(profile.runcall(engine.step)[0]) == 128
    assert pstats.Stats(profile).total_calls / (16 * 128) < 100


def test_a_steps_predictions_bring_on_no_collection_of_cycles():
    llm = load("sdar", block_size=32, accept_threshold=None, max_num_batched_tokens=2**15, num_pages=1024)
    for index in range(128):
        llm.add_request([index, *range(31)], SamplingParams(0, 32, ignore_eos=True), stream=False)
    llm.step()
    llm.step()
    gc.collect()
    before = gc.get_stats()[0]["collections"]
    for _ in range(8):
        engine_of(llm).step()
    assert gc.isenabled() and gc.get_stats()[0]["collections"] - before <= 2  # there were two for each step
