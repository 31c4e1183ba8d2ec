"""The parts of an encoder like BERT. `model/encoder.py` builds and runs them."""

from typing import Annotated

from msgspec import Meta, Struct

from chairlift.engine.model.specs.sublayer import Cost, Positive, Size, SublayerSpec


class EncoderSpec(Struct, frozen=True):
    token_types: Size  # BERT's `type_vocab_size`: the number of segment embeddings.
    first_position: Annotated[int, Meta(ge=0)]  # The row of the position embeddings for a prompt's first token.
    layer_norm_eps: Positive


class EncoderAttentionSpec(SublayerSpec, frozen=True, tag="encoder_attention"):
    heads: Size
    head_size: Annotated[int, Meta(ge=1, le=128)]

    def can_split(self, ranks: int) -> bool:
        """An encoder is too small to gain from tensor parallelism."""
        return ranks == 1

    def cost(self, hidden_size: int) -> Cost:
        return Cost(weights=4 * hidden_size**2, flops_per_key=4 * hidden_size)  # Four projections, two dot products.


class EncoderMlpSpec(SublayerSpec, frozen=True, tag="encoder_mlp"):
    intermediate_size: Size

    def cost(self, hidden_size: int) -> Cost:
        return Cost(weights=2 * hidden_size * self.intermediate_size)
