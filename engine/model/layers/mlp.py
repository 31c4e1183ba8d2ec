"""The gated MLP: down(activation(gate(x)) * up(x))."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.lora import AdaptedGate, AnyLinear, Target
from chairlift.engine.model.specs.mlp import MlpSpec
from chairlift.kernels.interface import Norm
from chairlift.kernels.weight import Weight


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    gate_up: AnyLinear  # It also applies the activation, and multiplies the two halves.
    down: AnyLinear

    needs_all_tokens: ClassVar[bool] = False

    def forward(self, context: ForwardContext) -> None:
        intermediate = context.add_norm_project(self.norm, self.gate_up)
        context.project(intermediate, self.down, context.update)


def build(spec: MlpSpec, builder: LayerBuilder, layer: int, norm: Norm) -> Mlp:
    name = f"layers.{layer}.mlp"
    return Mlp(
        norm=norm,
        gate_up=build_gate_up(spec, builder, name),
        down=builder.adaptable_output(f"{name}.down_proj", spec.intermediate_size, spec.bias),
    )


def build_gate_up(spec: MlpSpec, builder: LayerBuilder, name: str) -> AnyLinear:
    matrices = []
    biases = []
    for part in (f"{name}.gate_proj", f"{name}.up_proj"):
        matrices.append(builder.weights.matrix(f"{part}.weight", spec.intermediate_size, builder.hidden_size))
        if spec.bias:
            biases.append(builder.weights.vector(f"{part}.bias", spec.intermediate_size))
    return pack_gate_up(builder, name, matrices, biases)


def pack_gate_up(
    builder: LayerBuilder, name: str, matrices: Sequence[Weight], biases: Sequence[Tensor] = ()
) -> AnyLinear:
    if not builder.lora:
        return builder.fuse(matrices, biases, gated=builder.activation)
    rows = [matrices[0].shape[0]]
    gate = builder.adaptable(builder.pack(matrices[:1], biases[:1]), Target(f"{name}.gate_proj", rows))
    up = builder.adaptable(builder.pack(matrices[1:], biases[1:]), Target(f"{name}.up_proj", rows))
    return AdaptedGate(gate, up, builder.activation)
