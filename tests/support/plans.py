"""A strategy that runs whatever plans a test gives it."""

from dataclasses import dataclass

from diffulex import SamplingParams, Strategy

TEXT = [(37 * index) % 311 for index in range(24)]


@dataclass(frozen=True, kw_only=True)
class Script(Strategy[list]):
    """Runs the given plans, keeps the given branches, and gives every entropy."""

    plans: object
    keep: object = None

    def start(self, seq):
        return []

    def extent(self, seq):
        return 32

    def branch_rows(self, seq):
        return 32

    def plan(self, seq, state):
        return self.plans[len(state)]

    def apply(self, seq, state, prediction):
        if self.keep is not None and not state:
            seq.keep(self.keep)
        state.append([list(each.entropy.values()) for each in (prediction, *prediction.branches)])
        if len(state) == len(self.plans):
            seq.finish(state)

    def preempt(self, seq, state):
        state.clear()


def run(llm, *plans, keep=None):
    its = SamplingParams(0, 4, decoding_strategy=Script, decoding_options={"plans": plans, "keep": keep})
    [output] = llm.generate([TEXT], its)
    assert output.error is None
    return output.result
