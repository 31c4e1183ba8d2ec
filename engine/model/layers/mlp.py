"""The gated MLP: down(activation(gate(x)) * up(x))."""

from dataclasses import dataclass
from typing import ClassVar

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.projections import AnyLinear
from chairlift.engine.model.specs.mlp import MlpSpec
from chairlift.kernels.interface import Norm


@dataclass(frozen=True)
class Mlp:
    norm: Norm
    gate_up: AnyLinear  # Gives activation(gate(x)) * up(x).
    down: AnyLinear

    needs_all_tokens: ClassVar[bool] = False  # In the last layer, it may run on only the sampled tokens.

    def forward(self, context: ForwardContext) -> None:
        intermediate = context.add_norm_project(self.norm, self.gate_up)
        context.project(intermediate, self.down, context.residual_update)


def build(spec: MlpSpec, builder: LayerBuilder, layer: int, norm: Norm) -> Mlp:
    name = f"layers.{layer}.mlp"
    size = spec.intermediate_size
    modules = (f"{name}.gate_proj", f"{name}.up_proj")
    gate, up = (builder.weights.matrix(f"{module}.weight", size, builder.hidden_size) for module in modules)
    biases = [builder.weights.vector(f"{module}.bias", size) for module in modules if spec.bias]
    return Mlp(
        norm=norm,
        gate_up=builder.gate_up(name, gate, up, biases),
        down=builder.output_projection_with_lora(f"{name}.down_proj", size, spec.bias),
    )
