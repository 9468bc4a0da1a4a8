"""Golden files and engines for all tests."""

import functools
import json
import os
import warnings
from pathlib import Path

import torch

from diffulex import Diffulex, DiffulexWarning, SamplingParams

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"
DECODE_FILES = sorted(path.stem for path in (GOLDEN / "decode").glob("*.json") if "modernbert" not in path.stem)
"""Those that our own decoder runs."""
OUTSIDE_DATA = Path(os.environ.get("DIFFULEX_TEST_DATA", ROOT / "tests" / "data"))
"""Other people's files, which a few tests use if they are there: gsm8k/{train,test}.jsonl and original-yamls/*.yml."""
MASK, EOS = 319, 318


def checkpoint(name):
    return str(GOLDEN / "checkpoints" / name)


def adapter(name):
    return str(GOLDEN / "adapters" / name)


def load(name, **options):
    """A fresh engine on a golden checkpoint. Tests pair models and strategies freely, so that warning is off."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not trained for", DiffulexWarning)
        return Diffulex(checkpoint(name), **{"device": "cpu", "dtype": "float32", "num_pages": 512, **options})


@functools.cache
def decode_file(name):
    """`name` is "<strategy>.<checkpoint>"."""
    return json.loads((GOLDEN / "decode" / f"{name}.json").read_text())


def load_for(file, **options):
    lora = {"lora_path": adapter(file["adapter"])} if file["adapter"] else {}
    return load(file["checkpoint"], decoding_strategy=file["strategy"], **lora, **options)


def case_params(case, **more):
    return SamplingParams(0, case["max_tokens"], trace=True, decoding_options=case["options"], **more)


def assert_golden(output, case):
    assert output.error is None, output.error
    assert (output.token_ids, output.finish_reason) == (case["output_ids"], case["finish"]), case["id"]
    steps = {}
    for write in output.trace:
        steps.setdefault(write.step, []).append([write.offset, None if write.how == "erased" else write.token])

    def visible(steps):
        cut = (sorted((write for write in step if write[0] < len(case["output_ids"])), key=str) for step in steps)
        return [step for step in cut if step]

    expected = [[[offset, None if token == MASK else token] for offset, token in step] for step in case["steps"]]
    assert visible(steps.values()) == visible(expected), case["id"]
    assert output.nfe <= case["forwards"], case["id"]


def run_golden(llm, cases, **more):
    """Run the cases in one batch, check each, and give the outputs."""
    outputs = llm.generate([case["prompt_ids"] for case in cases], [case_params(case, **more) for case in cases])
    for output, case in zip(outputs, cases, strict=True):
        assert_golden(output, case)
    return outputs


def drain(llm):
    """Step until nothing is left, and give every ending in order."""
    ended = []
    while True:
        ended += [output for output in llm.step()[0] if output.is_finished]
        if llm.is_finished():
            return ended


def answer(output):
    """All that scheduling must not change."""
    return output.token_ids, output.text, output.finish_reason, output.nfe, output.error


def engine_of(llm):
    return llm._backend


def running(llm):
    """The ids of the admitted requests, in the order of their admission."""
    return [request.output.req_id for request in engine_of(llm).scheduler.running]


def preempt(llm, req_id):
    """Take a running request's pages, as a full pool would. False if it isn't running."""
    engine = engine_of(llm)
    request = engine.requests.get(req_id)
    if request not in engine.scheduler.running:
        return False
    engine.scheduler.preempt(request)
    return True


def run_preempted(llm, prompts, each):
    """`generate`, with every request preempted after each of its steps."""
    outputs, done = dict.fromkeys(map(llm.add_request, prompts, each)), set()
    while not llm.is_finished():
        for output in llm.step()[0]:
            outputs[output.req_id] = output
            if (output.req_id, output.steps) not in done:
                done.add((output.req_id, output.steps))
                preempt(llm, output.req_id)
    return list(outputs.values())


def script(llm, probabilities):
    """Stub the model out: `probabilities(row)` gives {token: probability}, and the other ids share what is left."""

    def row_of_logits(row):
        given = probabilities(row)
        probs = torch.full((320,), max(1 - sum(given.values()), 1e-12) / (320 - len(given)))
        probs[list(given)] = torch.tensor(list(given.values()))
        return probs.log()

    runner = engine_of(llm).runner
    runner.forward = lambda batch: batch.positions[batch.wanted]
    runner.model.logits = lambda rows, _: torch.stack([row_of_logits(row) for row in rows.tolist()])
    return llm
