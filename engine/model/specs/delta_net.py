"""Gated DeltaNet: linear attention, which keeps a recurrent state of fixed size in place of a KV cache."""

from typing import Annotated, ClassVar

from msgspec import Meta

from chairlift.engine.model.specs.sublayer import Cost, Size, SublayerSpec

BYTES_PER_STATE_ELEMENT = 4


class DeltaNetSpec(SublayerSpec, frozen=True, tag="delta_net"):
    key_heads: Size
    value_heads: Size
    key_size: Annotated[int, Meta(ge=4, le=256, multiple_of=4)]
    value_size: Size
    conv_size: Annotated[int, Meta(ge=2, le=8)]  # The kernel size of the causal convolution.

    split_fields: ClassVar[tuple[str, ...]] = ("key_heads", "value_heads")  # Divided among tensor-parallel ranks.

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    def lora_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        return {
            "delta_net.in_proj_qkv": (2 * self.key_width + self.value_width, hidden_size),
            "delta_net.in_proj_z": (self.value_width, hidden_size),
            "delta_net.in_proj_b": (self.value_heads, hidden_size),
            "delta_net.in_proj_a": (self.value_heads, hidden_size),
            "delta_net.out_proj": (hidden_size, self.value_width),
        }

    def cost(self, hidden_size: int) -> Cost:
        projected_width = 2 * self.key_width + 3 * self.value_width  # Q and K, then V, output gate and out_proj.
        state_size = self.value_width * self.key_size
        return Cost(
            weights=hidden_size * projected_width,
            state_flops=6 * state_size,  # Three multiply-adds: state @ key, the update, and state @ query.
            state_bytes=2 * state_size * BYTES_PER_STATE_ELEMENT,
        )
