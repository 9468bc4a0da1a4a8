"""The checker passes every built-in strategy, and finds planted faults."""

import dataclasses
import itertools
import random
from dataclasses import dataclass

import pytest

from diffulex import Forward, Hook
from diffulex.check import CheckFailed, check_strategy
from diffulex.cli import main
from diffulex.plugins import registry
from diffulex.strategies.block import BlockDiffusion
from diffulex.strategies.fast_dllm_v1 import FastDLLMv1
from diffulex.strategies.multi_bd import MultiBD
from diffulex.strategies.wino import WINO


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.strategy_names())
def test_every_built_in_strategy_passes(name):
    options = {
        "fast_dllm_v2": {"sub_block_size": 4, "use_block_cache": True},
        "indel": {"delete_token_id": 3, "split_token_id": 7, "max_post_edit_steps": 1, "steps_per_block": 2},
        "daedal": {"initial_length": 4, "block_size": 4, "eos_window": 2, "expansion_size": 3},
        "prophet": {"block_size": 4, "cue_ids": [5], "cue_start": 2, "answer_start": 3, "gap_thresholds": [9, 3, 1]},
        "d2_cache": {"block_size": 3, "mask_rows": 2},
        "dllm_cache": {"block_size": 3, "prompt_refresh_every": 5, "refresh_every": 3},
        **dict.fromkeys(("sparse_dllm", "klass"), {"block_size": 3}),  # noqa: RUF024
        "wedlm": {"window_size": 4, "entropy_threshold": 1.5},
        **dict.fromkeys(("seeded_block", "self_speculation"), {"block_size": 3}),  # noqa: RUF024
        **dict.fromkeys(("lopa", "wino", "dpad", "adablock"), {"block_size": 3}),  # noqa: RUF024
    }.get(name, {})
    assert any("preempted at every step" in trial for trial in check_strategy(name, **options))


@dataclass(frozen=True)
class ForgetsToRebuild(BlockDiffusion):
    def preempt(self, seq, state):
        pass


@dataclass(frozen=True)
class OpensABlockInTheRebuild(MultiBD):
    buffer_size: int = 2

    def preempt(self, seq, state):
        super().preempt(seq, state)
        for block in state.blocks:
            block.in_window = False
        self.open_block(seq, state)


@dataclass(frozen=True)
class RefreshesInsteadOfReplaying(FastDLLMv1):
    def preempt(self, seq, state):
        super().preempt(seq, state)
        block = state.blocks[-1]
        if block.steps:
            block.notes["history"] = [(None, seq.tokens[block.start :])]


@dataclass(frozen=True)
class UsesTheGlobalGenerator(BlockDiffusion):
    def denoise(self, seq, block, prediction):
        seq.accept(prediction, [random.choice(seq.masked(block.start, block.end))])


@dataclass(frozen=True)
class SharesStateBetweenRequests(BlockDiffusion):
    calls = itertools.count()

    def denoise(self, seq, block, prediction):
        seq.accept(prediction, seq.masked(block.start, block.end)[: 1 + next(self.calls) % 3])


@dataclass(frozen=True)
class PlanChangesTheState(BlockDiffusion):
    def plan(self, seq, state):
        state.blocks[-1].steps += seq.num_filled > 0
        return super().plan(seq, state)


@dataclass(frozen=True)
class HoldsALambda(BlockDiffusion):
    def denoise(self, seq, block, prediction):
        block.notes["rule"] = lambda: None
        super().denoise(seq, block, prediction)


@dataclass(frozen=True)
class ChangesThePrompt(BlockDiffusion):
    def denoise(self, seq, block, prediction):
        if block.steps == 2:
            seq.tokens[0] += 1
        seq.accept(prediction, seq.masked(block.start, block.end)[:1])


@dataclass(frozen=True)
class NeverForces(BlockDiffusion):
    patience = 30

    def denoise(self, seq, block, prediction):
        seq.accept(prediction, [p for p in seq.masked(block.start, block.end) if prediction.confidence[p] > 0.9999])


@dataclass(frozen=True)
class StopsEarly(BlockDiffusion):
    def denoise(self, seq, block, prediction):
        super().denoise(seq, block, prediction)
        seq.finish("done")


@dataclass(frozen=True)
class HoardsPages(BlockDiffusion):
    def extent(self, seq):
        return seq.limit + 100


@dataclass(frozen=True)
class KeepsStaleKV(BlockDiffusion):
    """Takes a block's K/V from its last denoising forward, which saw masks."""

    def plan(self, seq, state):
        forward, last = super().plan(seq, state), state.blocks[-1]
        start = last.start if state.cached else 0
        return dataclasses.replace(forward, start=start, see=last.end if start else forward.see, final=0)


@dataclass(frozen=True)
class ReadsAnotherBranch(BlockDiffusion):
    def extent(self, seq):
        return super().extent(seq) + 2

    def branch_rows(self, seq):
        return 3

    def plan(self, seq, state):
        forward = super().plan(seq, state)
        end = forward.end
        branches = [Forward(end, end + 2, end + 2, tokens=[1, 2]), Forward(end, end + 1, end + 2, tokens=[3])]
        return dataclasses.replace(forward, branches=branches)


@dataclass(frozen=True)
class ErasesWhatWasStreamed(WINO):
    def settled(self, seq, state):
        return seq.first_masked


@dataclass(frozen=True)
class HookDependsOnTheBatch(BlockDiffusion):
    def plan(self, seq, state):
        return dataclasses.replace(super().plan(seq, state), hook=Hook(against_the_last_call))


def against_the_last_call(logits, last=[0]):  # noqa: B006
    mixed, last[0] = logits + last[0], logits.mean(0)
    return mixed


@dataclass(frozen=True)
class KeepsStateOutsideTheState(BlockDiffusion):
    def denoise(self, seq, block, prediction):
        seq.__dict__.setdefault("calls", []).append(None)
        seq.accept(prediction, [(masked := seq.masked(block.start, block.end))[len(seq.calls) % len(masked)]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (ForgetsToRebuild, r"At step 2, after 1 preemptions .*preempted once.* have no K/V"),
        (OpensABlockInTheRebuild, r"At step \d+, after 1 preemptions .* The same prediction gave"),
        (RefreshesInsteadOfReplaying, r"At step 2, after 1 preemptions .* other K/V"),
        (KeepsStaleKV, r"At step \d+, after 1 preemptions .* other K/V"),
        (UsesTheGlobalGenerator, r"in one batch.* The same prediction gave"),
        (SharesStateBetweenRequests, r"in one batch.* The same prediction gave"),
        (PlanChangesTheState, r"At step 2 .* `plan` changed"),
        (HoldsALambda, r"At step 2 .* pickling"),
        (ChangesThePrompt, r"At step 3 .* position 0 without `seq.write`"),
        (NeverForces, r"no progress in 30 forwards"),
        (StopsEarly, r"At step 1 .* It stopped after"),
        (HoardsPages, r"100 past the limit"),
        (ReadsAnotherBranch, r"ReadsAnotherBranch is at fault. In branch 1, which reads only its own rows"),
        (ErasesWhatWasStreamed, r"erased position \d+, which is in settled text and may have been streamed"),
        (HookDependsOnTheBatch, r"in one batch.* its hook isn't pure"),
        (KeepsStateOutsideTheState, r"with speculation.* The same prediction gave"),
    ],
)
def test_a_planted_fault_is_found(faulty, message):
    with pytest.raises(CheckFailed, match=message):
        check_strategy(faulty)


@dataclass(frozen=True)
class RecomputesFromTheFirstMask(FastDLLMv1):
    def partial(self, seq, block):
        return range(seq.first_masked, seq.limit) if block.steps else None


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (RecomputesFromTheFirstMask, {"block_size": 4}),
        ("semi_ar", {"cfg_scale": 1.5, "block_size": 3}),
        ("lopa", {"attention": "block", "block_size": 3}),
        ("dpad", {"suffix_sigma": 2, "suffix_window": 6, "block_size": 3, "cache": "prefix", "rule": "credit"}),
    ],
)
def test_the_wider_plans_pass(strategy, options):
    assert any("with speculation" in trial for trial in check_strategy(strategy, **options))


def test_exit_statuses(capsys):
    assert main(["check", f"{__file__}:ForgetsToRebuild"]) == 1
    assert "FAILED. At step 2" in capsys.readouterr().err
    assert main(["check", f"{__file__}:ForgetsToRebuilt"]) == 2
    assert "Did you mean 'ForgetsToRebuild'" in capsys.readouterr().err
    assert main(["check", "block", "--block-size", "0"]) == 2
    assert capsys.readouterr().err == "error: block_size must be a whole number from 1 to 1024, not '0'.\n"
