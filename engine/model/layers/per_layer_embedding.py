"""Gemma's per-layer embedding: the token is embedded again for this layer, and the residual stream gates the result."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.lora import LoraTarget
from chairlift.engine.model.projections import AnyLinear
from chairlift.engine.model.specs.per_layer_embedding import PerLayerEmbeddingSpec
from chairlift.kernels.interface import GELU, Linear, Norm, Rows


@dataclass(frozen=True)
class PerLayerEmbedding:
    """The layer's embedding is the sum of an entry of its own table and a projection of the main embedding."""

    norm: Norm
    gate: AnyLinear
    table: Linear
    image_entry: Tensor  # [1, size]: the entry of `table` that every token of an image gets.
    main_embedding: Linear
    projection: AnyLinear
    projection_norm: Norm
    output: AnyLinear
    output_norm: Norm

    needs_all_tokens: ClassVar[bool] = True  # `embed` gives a row for every token, sampled or not.

    def forward(self, context: ForwardContext) -> None:
        kernels = context.kernels
        gates = context.add_norm_project(self.norm, self.gate)
        projected = context.buffer("scratch", self.gate.outputs)
        looked_up = context.buffer("looked up", self.gate.outputs)
        embedded = context.residual_update  # This buffer is unused until the output is written.
        batch = context.batch
        kernels.embed(self.main_embedding, batch, embedded)
        kernels.embed(self.table, batch, looked_up)
        if batch.image_rows is not None:
            kernels.gather(Rows(batch.image_embeddings[0], embedded.live), batch.image_rows, embedded)
            context.fill_rows(self.image_entry, batch.image_rows, looked_up)
        context.project(embedded, self.projection, projected)
        kernels.normalise(projected, self.projection_norm)
        kernels.modulate(projected, gates, GELU, plus=looked_up)  # projected = (projected + looked_up) * GELU(gates)
        context.project(projected, self.output, context.residual_update)
        kernels.normalise(context.residual_update, self.output_norm)


def build(spec: PerLayerEmbeddingSpec, builder: LayerBuilder, layer: int, norm: Norm) -> PerLayerEmbedding:
    """The model defines the sum as (projected + looked_up * sqrt(size)) / sqrt(2). No kernel applies those factors.

    Instead `projected` is divided by sqrt(size), through its norm's weight, so the sum is too small by sqrt(size / 2).
    The output norm cancels that factor, once its epsilon is divided by the factor's square.
    """
    name = f"layers.{layer}.per_layer_embedding"
    weights = builder.weights
    size = spec.size
    # The checkpoint has one table and one projection for all layers, of which this layer takes its slice.
    start = layer * size
    total_size = size * len(builder.config.layers)
    table = weights.matrix("per_layer_embedding.table.weight", builder.config.vocab_size, total_size)
    projection = weights.matrix("per_layer_embedding.projection.weight", total_size, builder.hidden_size)
    projection_norm = builder.norm("per_layer_embedding.projection_norm", size)
    output_norm = builder.norm(f"{name}.output_norm")
    gate = weights.matrix(f"{name}.gate_proj.weight", size, builder.hidden_size)
    lora_target = LoraTarget("per_layer_embedding.projection", [total_size], lambda rows: rows.narrow(0, start, size))
    image_entry = table.rows(spec.image_token_id, 1).dequantize()[:, start : start + size]
    return PerLayerEmbedding(
        norm=norm,
        gate=builder.with_lora(builder.pack([gate]), LoraTarget(f"{name}.gate_proj", [size])),
        table=builder.pack([table.columns(start, size)]),
        image_entry=builder.kernels.matrix(1, size, builder.kernels.dtype).copy_(image_entry),
        main_embedding=builder.embedding,
        projection=builder.with_lora(builder.pack([projection.rows(start, size)]), lora_target),
        projection_norm=replace(projection_norm, weight=projection_norm.weight / size**0.5),
        output=builder.output_projection_with_lora(f"{name}.out_proj", size),
        output_norm=replace(output_norm, epsilon=output_norm.epsilon * 2 / size),
    )
