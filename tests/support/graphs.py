"""Stand-ins for CUDA's recorder."""

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


def rerun(run):
    return run


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays the recorded ops on the recorded tensors, and runs none of the model's Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **(kwargs or {}))
        assert all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(outputs)), f"{op} reads on the host"
        assert torch.Tag.dynamic_output_shape not in op.tags or op is torch.ops.aten.index.Tensor, op

        def step():
            for old, new in zip(*map(pytree.tree_leaves, (outputs, op(*args, **(kwargs or {})))), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(step)
        return outputs


def tape(run):
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run
    with pytest.MonkeyPatch.context() as patch, Tape() as recording:
        patch.setattr(InterpretedFunction, "run", lambda *a, **k: recording.steps.append(lambda: launch(*a, **k)))
        run()
    return lambda: [step() for step in recording.steps]
