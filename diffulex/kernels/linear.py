"""The modules that hold weight matrices. `Ops.pack` lays them out once they are loaded."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor, nn

from diffulex.kernels.choosing import Chosen
from diffulex.kernels.matrix import Matrix, frozen
from diffulex.kernels.reordered import Reordered

Activation = Literal["silu", "gelu_tanh"]
Mixer = Callable[[Tensor, "Experts", Tensor, Tensor, tuple[Matrix, Matrix] | None], Tensor]
"""A candidate for `Ops.experts`."""


class Linear(nn.Module):
    """y = x W^T + b for x of [rows, inputs]."""

    def __init__(self, weight: Matrix, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = None if bias is None else frozen(bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.product(x, self.bias)


class Experts(nn.Module):
    """The stacked weights of gated MLPs, for `Ops.experts`. In `gate_up` the gate's rows come first."""

    chosen: Chosen[Mixer] | None = None

    def __init__(self, gate_up: Matrix, down: Matrix, activation: Activation) -> None:
        super().__init__()
        assert down.experts is not None
        self.count = down.experts
        self.width = down.inputs
        self.activation: Activation = activation
        self.gate_up = gate_up
        self.down = down

    def are_like(self, gate_up: Matrix, down: Matrix) -> bool:
        """Whether these are of one expert's shapes and formats."""
        pairs = (self.gate_up, gate_up), (self.down, down)
        if any(isinstance(matrix, Reordered) for pair in pairs for matrix in pair):
            return False
        return all(
            (one.outputs, one.inputs, one.format) == (other.outputs, other.inputs, other.format) for one, other in pairs
        )


class Routing(NamedTuple):
    """How `Ops.route` picks each row's experts. Without a limit by groups or by blocks, they are its best."""

    picks: int
    sigmoid: bool = False
    """The scores are the logits' sigmoids, and not their softmax."""
    normalize: bool = False
    """The chosen scores are scaled to sum to 1."""
    scale: float = 1.0
    groups: tuple[int, int] | None = None
    """The experts fall into so many groups, and a row picks from so many: those whose best two scores sum highest."""
    blocks: tuple[int, int] | None = None
    """So many rows in a run pick from so many experts: those with the highest scores in any of the rows."""


def multiplied(model: nn.Module) -> list[Matrix]:
    """The matrices that the model multiplies by. An embedding's is among them only if the head shares it."""
    holders = (module for module in model.modules() if isinstance(module, Linear | Experts))
    return [each for holder in holders for each in holder.modules() if isinstance(each, Matrix) and each.planes]
