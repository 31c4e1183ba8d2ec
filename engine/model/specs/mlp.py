"""The gated MLP: SwiGLU or GeGLU, depending on the model's activation."""

from typing import ClassVar

from chairlift.engine.model.specs.sublayer import Cost, Size, SublayerSpec


class MlpSpec(SublayerSpec, frozen=True, tag="mlp"):
    intermediate_size: Size
    bias: bool = False

    split_fields: ClassVar[tuple[str, ...]] = ("intermediate_size",)  # Divided among tensor-parallel ranks.

    def lora_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        return {
            "mlp.gate_proj": (self.intermediate_size, hidden_size),
            "mlp.up_proj": (self.intermediate_size, hidden_size),
            "mlp.down_proj": (hidden_size, self.intermediate_size),
        }

    def cost(self, hidden_size: int) -> Cost:
        return Cost(weights=3 * hidden_size * self.intermediate_size)
