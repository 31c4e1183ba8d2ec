"""Gemma's per-layer embedding: each layer looks the token up again, in a small table of its own."""

from typing import ClassVar

from chairlift.engine.model.specs.sublayer import Cost, Size, SublayerSpec


class PerLayerEmbeddingSpec(SublayerSpec, frozen=True, tag="per_layer_embedding"):
    size: Size  # The width of an entry of the table.
    image_token_id: int = 0  # Each token of an image looks up this token's entry in the table.

    needs_all_reduce: ClassVar[bool] = False  # Every rank computes the whole sublayer.

    def lora_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        return {
            "per_layer_embedding.gate_proj": (self.size, hidden_size),
            "per_layer_embedding.out_proj": (hidden_size, self.size),
        }

    def cost(self, hidden_size: int) -> Cost:
        """Counts no work: the projections are small, and `Cost` is only used for a lower bound on a step's time."""
        return Cost()
