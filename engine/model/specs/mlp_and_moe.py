"""Gemma's feed-forward with experts: an MLP and an MoE side by side, each with norms of its own."""

from typing import ClassVar, Self

from msgspec.structs import replace

from chairlift.engine.model.specs.mlp import MlpSpec
from chairlift.engine.model.specs.moe import MoESpec
from chairlift.engine.model.specs.sublayer import Cost, SublayerSpec


class MlpAndMoESpec(SublayerSpec, frozen=True, tag="mlp_and_moe"):
    mlp: MlpSpec
    moe: MoESpec

    needs_all_reduce: ClassVar[bool] = False  # The sublayer all-reduces each branch itself, before the branch's norm.

    def can_split(self, ranks: int) -> bool:
        return self.mlp.can_split(ranks) and self.moe.can_split(ranks)

    def split(self, ranks: int) -> Self:
        return replace(self, mlp=self.mlp.split(ranks), moe=self.moe.split(ranks))

    def lora_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        return self.mlp.lora_shapes(hidden_size) | {"moe.router": (self.moe.experts, hidden_size)}

    def cost(self, hidden_size: int) -> Cost:
        moe = self.moe.cost(hidden_size)
        return replace(moe, weights=moe.weights + self.mlp.cost(hidden_size).weights)
