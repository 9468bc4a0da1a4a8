"""Nothing that was computed under other weights, hooks or modules is used again."""

import pytest
import torch

from diffulex import SamplingParams
from support import adapter, drain, engine_of, load

PROMPT, GREEDY = list(range(3, 103)), SamplingParams(0, 12, ignore_eos=True)


class Silent(torch.nn.Module):
    def forward(self, x):
        return x * 0


def swapped(owner, name, new):
    old = getattr(owner, name)
    setattr(owner, name, new)
    return lambda: setattr(owner, name, old)


def negated(tensor):
    tensor.neg_()
    return tensor.neg_


def new_forward(mlp):
    mlp.forward = lambda x: x * 0
    return lambda: delattr(mlp, "forward")


def everywhere(mlp):
    register = torch.nn.modules.module.register_module_forward_hook
    return register(lambda module, _, out: out * 0 if module is mlp else None).remove


CHANGES = {
    "hook": lambda layer: layer.mlp.register_forward_hook(lambda _, __, out: out * 0).remove,
    "pre-hook": lambda layer: layer.mlp.register_forward_pre_hook(lambda _, given: -given[0]).remove,
    "global hook": lambda layer: everywhere(layer.mlp),
    "module": lambda layer: swapped(layer, "mlp", Silent()),
    "forward": lambda layer: new_forward(layer.mlp),
    "in place": lambda layer: negated(layer.mlp_norm.weight),
    "through data": lambda layer: negated(layer.mlp_norm.weight.data),
    "new data": lambda layer: swapped(layer.mlp_norm.weight, "data", -layer.mlp_norm.weight.data),
    "parameter": lambda layer: swapped(layer.mlp_norm, "weight", torch.nn.Parameter(-layer.mlp_norm.weight, False)),
    "matrix": lambda layer: negated(next(layer.mlp.down_proj.parameters())),
}
CODE = ("hook", "pre-hook", "global hook", "module", "forward")


def tokens(llm):
    return llm.generate([PROMPT], GREEDY)[0].token_ids


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_and_its_undoing_reach_the_prompt_and_the_graphs(name):
    change = CHANGES[name]
    llm, fresh = load("sdar", max_num_batched_tokens=128), load("sdar", enable_prefix_caching=False)
    undo = change(fresh.model.layers[0])
    changed = tokens(fresh)
    undo()
    runner, replays = engine_of(llm).runner, []
    runner.capture(lambda run: lambda: (replays.append(run), run()), at_once=False)
    clean, before = tokens(llm), set(replays)
    undo = change(llm.model.layers[0])
    try:
        replays.clear()
        assert clean != tokens(llm) == changed
        # A real graph would replay the model as it was recorded, and would skip a user's Python.
        assert before and before.isdisjoint(replays) and bool(replays) == (name not in CODE)
    finally:
        undo()
    assert tokens(llm) == clean and llm.generate([PROMPT], GREEDY)[0].cached_tokens == 96


def test_a_hook_that_is_steered_from_outside_acts_on_every_prompt():
    llm, strength = load("sdar"), [1]
    clean = tokens(llm)
    llm.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * strength[0])
    assert tokens(llm) == clean
    strength[0] = 0
    silenced = tokens(llm)
    llm.reconfigure(device="cpu", enable_prefix_caching=False)
    assert clean != silenced == tokens(llm)


def test_reset_prefix_cache_covers_what_cannot_be_seen_also_for_a_request_under_way():
    llm, fresh = (load("sdar", max_num_batched_tokens=64) for _ in range(2))
    tokens(llm)
    llm.reset_prefix_cache()
    llm.add_request(PROMPT, GREEDY)
    llm.step()
    for each in (llm, fresh):
        each.model.layers[0].mlp_norm.weight.numpy()[:] *= -1
    assert llm.reset_prefix_cache() is True
    assert drain(llm)[0].token_ids == tokens(fresh) == tokens(llm)


@pytest.mark.parametrize("strategy", ["block", "fast_dllm_v2"])
def test_a_request_ends_although_each_step_has_a_new_hook(strategy):
    llm = load("fast-dllm-v2", decoding_strategy=strategy, max_num_batched_tokens=64)
    expected = tokens(llm)
    llm.add_request(PROMPT, GREEDY)
    outputs = []
    for _ in range(200):
        with llm.model.norm.register_forward_hook(lambda *_: None):
            outputs += llm.step()[0]
    assert (outputs[0].finish_reason, outputs[0].token_ids) == ("length", expected)


def test_our_own_changes_cost_no_request_its_pages():
    llm = load("dream", decoding_strategy="d2f")
    assert llm.model
    llm.add_request(PROMPT, GREEDY)
    llm.step()
    llm.load_adapter("qv", adapter("dream-qv"))
    assert drain(llm)[0].preemptions == 0
