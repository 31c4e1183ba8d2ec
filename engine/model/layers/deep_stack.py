"""Qwen3-VL's DeepStack: a decoder layer ends by adding another output of the vision tower to each image token."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.specs.deep_stack import DeepStackSpec
from chairlift.kernels.interface import Norm, Rows


@dataclass(frozen=True)
class DeepStack:
    norm: Norm
    table_index: int  # Which of `Batch.image_embeddings` this layer adds.
    zeros: Tensor  # [1, hidden size]

    needs_all_tokens: ClassVar[bool] = True  # `image_rows` has an entry for every token, sampled or not.

    def forward(self, context: ForwardContext) -> None:
        batch = context.batch
        if batch.image_rows is None:
            return
        update = context.add_norm(self.norm)  # Adds the previous sublayer's output to the residual, freeing `update`.
        # No entry of `batch.rows` is negative, so every row is zeroed. The gather then fills only image tokens' rows.
        context.fill_rows(self.zeros, batch.rows, update)
        context.kernels.gather(Rows(batch.image_embeddings[self.table_index], update.live), batch.image_rows, update)


def build(spec: DeepStackSpec, builder: LayerBuilder, layer: int, norm: Norm) -> DeepStack:
    zeros = builder.kernels.matrix(1, builder.hidden_size, builder.kernels.dtype)
    return DeepStack(norm, table_index=1 + layer, zeros=zeros)  # Table 0 holds the main image embeddings.
