"""A mixture of experts (MoE): a router sends each token to a few of many gated MLPs."""

from typing import ClassVar

from chairlift.engine.model.specs.sublayer import Cost, Size, SublayerSpec


class MoESpec(SublayerSpec, frozen=True, tag="moe"):
    experts: Size
    top_k: Size
    intermediate_size: Size  # The size of one routed expert.
    renormalise: bool  # The chosen experts' routing weights are scaled to add up to one.
    shared_intermediate_size: int = 0  # The size of the expert that every token goes through, or zero if there is none.
    bias: bool = False  # The router and the routed experts' projections have biases.
    expert_scales: bool = False  # Each expert's routing weight is multiplied by a learned number.

    # Under tensor parallelism these sizes are divided, so every rank holds a slice of every expert.
    split_fields: ClassVar[tuple[str, ...]] = ("intermediate_size", "shared_intermediate_size")

    def lora_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        size = self.shared_intermediate_size
        shared_expert = {
            "moe.shared_expert.gate_proj": (size, hidden_size),
            "moe.shared_expert.up_proj": (size, hidden_size),
            "moe.shared_expert.down_proj": (hidden_size, size),
            "moe.shared_expert_gate": (1, hidden_size),
        }
        return shared_expert if size else {}

    def cost(self, hidden_size: int) -> Cost:
        router = hidden_size * self.experts
        shared_expert = 3 * hidden_size * self.shared_intermediate_size
        return Cost(
            weights=router + shared_expert,
            expert_weights=self.experts * 3 * hidden_size * self.intermediate_size,
            expert_share=self.top_k / self.experts,
        )
