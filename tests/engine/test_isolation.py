"""A NaN or a faulty strategy fails its own request, and no other."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from diffulex import Embeds, Forward, Hook, SamplingParams, UsageError, Wants
from diffulex.strategies.block import BlockDiffusion
from support import MASK, answer, engine_of, load

PROMPT = list(range(10, 22))
HEALTHY = SamplingParams(0, 16, ignore_eos=True)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_nan_ends_one_request_and_spares_the_next_user_of_its_pages(shared, temperature):
    llm = load("sdar", page_size=4, num_pages=16)
    runner = engine_of(llm).runner
    forward = runner.forward

    def poisoned(batch):
        batch.is_soft = (batch.ids == 13) & (batch.positions == 3)
        batch.soft = torch.full((len(batch.ids), 64), torch.nan)
        return forward(batch)

    runner.forward = poisoned
    sick, neighbour = llm.generate(
        [PROMPT, PROMPT[1:]], [dataclasses.replace(HEALTHY, temperature=temperature), HEALTHY]
    )
    runner.forward = forward
    assert (sick.finish_reason, sick.token_ids) == ("error", []) and "NaN" in sick.error
    expected = shared("sdar").generate([PROMPT[1:], PROMPT], HEALTHY)
    assert answer(neighbour) == answer(expected[0])
    assert answer(llm.generate([PROMPT], HEALTHY)[0]) == answer(expected[1])


def plans(**changes):
    def plan(self, seq, state):
        return dataclasses.replace(BlockDiffusion.plan(self, seq, state), **changes)

    return {"plan": plan}


def plans_on_a_repeat(**changes):
    """The third step of a block has the second's span, which has been checked."""

    def plan(self, seq, state):
        forward = BlockDiffusion.plan(self, seq, state)
        return dataclasses.replace(forward, **changes) if state.blocks[-1].steps == 2 else forward

    return {"plan": plan}


def raises(*_):
    raise KeyError("boom")


def flicker(self, seq, block, prediction):
    if not seq.erase(block.end - 1):
        seq.write(block.end - 1, 5)


FAULTS = {
    "start": ({"start": raises}, "KeyError: 'boom'"),
    "extent": ({"extent": raises}, "KeyError: 'boom'"),
    "no extent": ({"extent": lambda *_: None}, "TypeError"),
    "plan": ({"plan": raises}, "boom"),
    "apply": ({"apply": raises}, "boom"),
    "no plan": ({"plan": lambda *_: None}, "`plan` must be a Forward, not NoneType"),
    "past its extent": (plans(end=999), "not within its extent"),
    "text for tokens": (plans(tokens="abc"), "`tokens` must be a list of whole numbers"),
    "no wants": (plans(wants=None), "`wants` must be a Wants"),
    "a bare tensor": (plans(embeds=torch.zeros(1, 64)), "`embeds` must be an Embeds"),
    "a bare function": (plans(hook=print), "`hook` must be a Hook"),
    "a hook that raises": (plans(hook=Hook(raises)), "boom"),
    "a hook that drops a row": (plans(hook=Hook(lambda logits: logits[1:])), "logits of the shape (4, 320)"),
    "a hook's odd values": (plans(hook=Hook(lambda logits: (logits, [1]))), "values must be a tensor"),
    "a branch that is none": (plans(branches=[(0, 4)]), "`branches[0]` must be a Forward"),
    "unannounced branches": (plans(branches=[Forward(12, 16, 16)]), "`branch_rows` promised at most 0"),
    "a final branch": (plans(branches=[Forward(12, 16, 16, final=4)]), "only the plan may have"),
    "keeps no branch": ({"denoise": lambda self, seq, *_: seq.keep(0)}, "its plan had 0 branches"),
    "rows without K/V": (plans(rows=[0, 15]), "leave out position 1"),
    "rows out of order": (plans(rows=[3, 2]), "in rising order"),
    "moves final rows": (plans(position_ids=range(1, 17)), "must equal the positions below 12"),
    "blinds a final row": (plans(hide={3: 0}), "`hide` runs from 3"),
    "erases the prompt": ({"denoise": lambda self, seq, *_: seq.erase(0)}, "erased position 0, which is in the prompt"),
    "writes and erases for ever": ({"denoise": flicker, "patience": 20}, "no progress in 20 forwards"),
    "a gap": (plans(start=4, see=16), "have no K/V"),
    "others' pages": (plans(see=17), "`see` runs from 17"),
    "sees nothing": (plans(see=0), "`see` runs from 0"),
    "short see": (plans(see=[16]), "1 entries"),
    "bad ids": (plans(tokens=[320] * 16), "`tokens` runs"),
    "predicts outside": (plans(predict=[16]), "`predict` runs"),
    "predicts outside on a repeat": (plans_on_a_repeat(predict=[16]), "`predict` runs"),
    "top k on a repeat": (plans_on_a_repeat(wants=Wants(top_k=999)), "top 999"),
    "bad ids on a repeat": (plans_on_a_repeat(tokens=[320] * 4), "`tokens` runs"),
    "a float for the end on a repeat": (plans_on_a_repeat(end=16.0), "`end` must be a whole number"),
    "predicts a fraction": (plans(predict=[12, 13.0, 14]), "other than whole numbers"),
    "predicts an array": (plans(predict=np.arange(12, 16)), "a range, not ndarray"),
    "scores an array": (plans(wants=Wants(logprob_of=np.arange(4))), "a range, not ndarray"),
    "soft array": (plans(embeds=Embeds([12], np.zeros((1, 64)))), "a tensor, not ndarray"),
    "final too soon": (plans(final=14), "they see later ones"),
    "soft and final": (plans(embeds=Embeds([0], torch.zeros(1, 64))), "`embeds.positions` runs"),
    "blend count": (plans(embeds=Embeds([12], [])), "one blend each"),
    "blend of ids": (plans(embeds=Embeds([12], [[3, 4]])), "with finite weights"),
    "blend weight": (plans(embeds=Embeds([12], [[(3, float("nan"))]])), "with finite weights"),
    "blend id": (plans(embeds=Embeds([12], [[(320, 1.0)]])), "`embeds.vectors` runs"),
    "soft shape": (plans(embeds=Embeds([12], torch.zeros(1, 3))), "vectors of shape"),
    "top k": (plans(wants=Wants(top_k=999)), "top 999"),
    "temperature": (plans(wants=Wants(temperature=-1)), "temperature -1"),
    "scores": (plans(wants=Wants(logprob_of=[1])), "1 log-probabilities for 4"),
    "embeds a bad id": ({"denoise": lambda self, seq, *_: seq.embed([320])}, "outside the vocabulary"),
    "writes the prompt": ({"denoise": lambda self, seq, *_: seq.write(0, 1)}, "in the prompt"),
    "writes the mask": ({"denoise": lambda self, seq, *_: seq.write(12, MASK)}, "the mask"),
    "settles a mask": ({"settled": lambda self, seq, state: len(seq.tokens)}, "is not filled"),
    "stalls": ({"denoise": lambda *_: None, "patience": 20}, "no progress in 20 forwards"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_strategy_fails_alone(shared, fault):
    members, message = FAULTS[fault]
    faulty = dataclass(frozen=True)(type("Faulty", (BlockDiffusion,), members))
    its = SamplingParams(0, 16, decoding_strategy=faulty, decoding_options={"accept_threshold": None})
    llm = shared("sdar", page_size=4)
    failed, healthy = llm.generate([PROMPT, PROMPT], [its, HEALTHY])
    assert failed.finish_reason == "error" and "Faulty" in failed.error and message in failed.error
    assert answer(healthy) == answer(shared("sdar", enable_prefix_caching=False).generate([PROMPT], HEALTHY)[0])
    assert llm.stats().pages_in_use == 0


def test_an_interrupted_call_leaves_the_ending_of_another_callers_request():
    class Interrupting(BlockDiffusion):
        def apply(self, *_):
            raise KeyboardInterrupt

    llm = load("sdar", enable_prefix_caching=False)
    other = llm.add_request(PROMPT, SamplingParams(0, 16, max_nfe=1))
    with pytest.raises(KeyboardInterrupt):
        llm.generate([PROMPT], SamplingParams(decoding_strategy=Interrupting))
    assert [(output.req_id, output.finish_reason) for output in llm.step()[0]] == [(other, "max_nfe")]
    assert llm.is_finished()


def test_prompts_are_checked_again_if_the_engine_is_reconfigured_meanwhile():
    llm = load("sdar")

    class Reconfiguring(BlockDiffusion):
        def extent(self, seq):
            if llm.stats().num_pages > 1:
                llm.reconfigure(device="cpu", page_size=4, num_pages=1)
            return super().extent(seq)

    with pytest.raises(UsageError, match="can never fit"):
        llm.generate([PROMPT], SamplingParams(0, 16, decoding_strategy=Reconfiguring))


def test_a_hook_that_bans_a_whole_row_is_blamed_and_not_the_model(shared):
    @dataclass(frozen=True, kw_only=True)
    class Banning(BlockDiffusion):
        def plan(self, seq, state):
            return dataclasses.replace(super().plan(seq, state), hook=Hook(torch.Tensor.fill_, (-torch.inf,)))

    [output] = shared("sdar").generate([PROMPT], dataclasses.replace(HEALTHY, decoding_strategy=Banning))
    assert "Banning is at fault. Its hook left a position no token" in output.error


def test_a_strategy_reads_the_tokenizer_and_reports_counters(shared):
    llm, options = shared("llada"), {"cue": "ab", "cue_start": 1, "answer_start": 0, "gap_thresholds": [0, 0, 0]}
    its = dataclasses.replace(HEALTHY, decoding_strategy="prophet", decoding_options=options)
    [output], cue = llm.generate([PROMPT], its), llm.tokenizer.encode("ab", add_special_tokens=False)
    assert output.token_ids[1 : 1 + len(cue)] == cue
    assert output.counters == {"exit_step": 1, "tokens_at_exit": 16 - len(cue)}
