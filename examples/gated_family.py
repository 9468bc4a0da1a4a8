"""SDAR with a learned gate on each layer's MLP."""

from dataclasses import replace

from torch import Tensor, nn

from diffulex.models import Architecture, Build, ConfigFile, Decoder, family_named

SDAR = family_named("sdar")


class Gated(nn.Module):
    def __init__(self, mlp: nn.Module, gate: nn.Parameter) -> None:
        super().__init__()
        self.mlp, self.gate = mlp, gate

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x) * self.gate.sigmoid()


def add_gates(decoder: Decoder, build: Build) -> None:
    for index, layer in enumerate(decoder.layers):
        gate = build.weights.vector(f"model.layers.{index}.mlp.output_gate", build.architecture.hidden_size)
        layer.mlp = Gated(layer.mlp, gate)


def architecture(config: ConfigFile) -> Architecture:
    return replace(SDAR.architecture(config), customize=add_gates)


GATED = replace(SDAR, name="gated", architectures=("GatedSDARForCausalLM",), model_types=(), architecture=architecture)
