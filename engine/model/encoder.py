"""An encoder like BERT: it takes whole prompts, laid end to end, and gives a vector or a score for each.

A "place" is a token's type and position together. `Rows` is a padded matrix, whose `live` counts the rows in use.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.config import Layer
from chairlift.engine.model.context import Allocator
from chairlift.engine.model.specs.encoder import EncoderAttentionSpec, EncoderMlpSpec, EncoderSpec
from chairlift.kernels.interface import Heads, Kernels, LayerNorm, Linear, Rows


@dataclass(frozen=True)
class EncoderBatch:
    """One step's work. All tensors are int32."""

    token_count: Tensor  # [1]
    token_ids: Tensor  # [tokens]
    places: Tensor  # [tokens]: each token's row in `Encoder.place_embedding`, from its token type and position
    runs: Rows  # [prompts, 2]: the index of each prompt's first token, and the prompt's token count
    pooled_ranges: Tensor  # [prompts, 2]: the first token and count of the tokens averaged into each prompt's vector


@dataclass(frozen=True)
class EncoderLayer:
    heads: Heads
    qkv: Linear
    output: Linear
    attention_norm: LayerNorm
    up: Linear
    down: Linear
    mlp_norm: LayerNorm


@dataclass(frozen=True)
class ScoreHead:
    """The head of a cross-encoder: score(tanh(dense(x)))."""

    dense: Linear
    score: Linear


@dataclass(frozen=True)
class Encoder:
    kernels: Kernels
    token_embedding: Tensor
    place_embedding: Tensor  # [token types * positions, hidden size]: a type's embedding plus a position's
    positions: int  # The rows that each token type has in `place_embedding`.
    embedding_norm: LayerNorm
    layers: list[EncoderLayer]
    head: ScoreHead | None

    def forward(self, batch: EncoderBatch, token_buffers: Allocator, prompt_buffers: Allocator) -> Tensor:
        """Return the output buffer, whose rows hold each prompt's pooled vector, or its score if there is a head."""
        kernels = self.kernels
        hidden_size = self.token_embedding.shape[1]

        def token_buffer(name: str, width: int) -> Rows:
            return Rows(token_buffers(name, width, kernels.dtype)[: len(batch.token_ids)], batch.token_count)

        def prompt_buffer(name: str, width: int, dtype: torch.dtype) -> Rows:
            return Rows(prompt_buffers(name, width, dtype), batch.runs.live)

        hidden = token_buffer("hidden", hidden_size)
        update = token_buffer("update", hidden_size)
        attended = token_buffer("attended", hidden_size)
        kernels.gather(Rows(self.token_embedding, batch.token_count), batch.token_ids, hidden)
        kernels.gather(Rows(self.place_embedding, batch.token_count), batch.places, update)
        kernels.add_layer_norm(hidden, update, self.embedding_norm)
        for layer in self.layers:
            qkv = token_buffer("qkv", layer.qkv.outputs)
            kernels.project(hidden, layer.qkv, qkv)
            kernels.attend_bidirectional(qkv, layer.heads, batch.runs, attended)
            kernels.project(attended, layer.output, update)
            kernels.add_layer_norm(hidden, update, layer.attention_norm)

            intermediate = token_buffer("intermediate", layer.up.outputs)
            kernels.project(hidden, layer.up, intermediate)
            kernels.gelu(intermediate)
            kernels.project(intermediate, layer.down, update)
            kernels.add_layer_norm(hidden, update, layer.mlp_norm)

        pooled = prompt_buffer("pooled", hidden_size, kernels.dtype)
        kernels.average(hidden, batch.pooled_ranges, pooled)
        if not self.head:
            return pooled.data
        dense = prompt_buffer("dense", hidden_size, kernels.dtype)
        score = prompt_buffer("score", 1, torch.float32)
        kernels.project(pooled, self.head.dense, dense)
        kernels.cap(dense, limit=1.0)  # A soft cap of 1 is tanh.
        kernels.project(dense, self.head.score, score)
        return score.data


def build_encoder(spec: EncoderSpec, builder: LayerBuilder, scores: bool) -> Encoder:
    """`scores` is true for a reranker (a cross-encoder), which has a head that gives the score."""
    config = builder.config
    weights = builder.weights
    hidden_size = config.hidden_size
    token_embedding = weights.vector("embedding.weight", config.vocab_size, hidden_size)
    position_embedding = weights.vector("position_embedding.weight", spec.first_position + config.context, hidden_size)
    type_embedding = weights.vector("type_embedding.weight", spec.token_types, hidden_size)
    place_embedding = type_embedding[:, None].float() + position_embedding[spec.first_position :].float()
    head = None
    if scores:
        head = ScoreHead(
            dense=build_linear(builder, ["head.dense"], hidden_size, hidden_size),
            score=build_linear(builder, ["head.score"], 1, hidden_size),
        )
    encoder = Encoder(
        kernels=builder.kernels,
        token_embedding=embedding_table(builder.kernels, token_embedding),
        place_embedding=embedding_table(builder.kernels, place_embedding.flatten(0, 1)),
        positions=config.context,
        embedding_norm=build_norm(spec, builder, "embedding_norm"),
        layers=[build_layer(spec, builder, layer, f"layers.{index}") for index, layer in enumerate(config.layers)],
        head=head,
    )
    weights.skip("pooler")  # Most checkpoints store a pooler, even if the model does not use it.
    weights.check_all_used()
    return encoder


def build_layer(spec: EncoderSpec, builder: LayerBuilder, layer: Layer, name: str) -> EncoderLayer:
    attention, mlp = layer.sublayers
    assert isinstance(attention, EncoderAttentionSpec)
    assert isinstance(mlp, EncoderMlpSpec)
    hidden_size = builder.hidden_size
    return EncoderLayer(
        heads=Heads(queries=attention.heads, kv=attention.heads, size=attention.head_size),
        qkv=build_linear(builder, [f"{name}.attention.{part}_proj" for part in "qkv"], hidden_size, hidden_size),
        output=builder.output_projection(f"{name}.attention.o_proj", hidden_size, bias=True),
        attention_norm=build_norm(spec, builder, f"{name}.attention_norm"),
        up=build_linear(builder, [f"{name}.mlp.up_proj"], mlp.intermediate_size, hidden_size),
        down=builder.output_projection(f"{name}.mlp.down_proj", mlp.intermediate_size, bias=True),
        mlp_norm=build_norm(spec, builder, f"{name}.mlp_norm"),
    )


def build_linear(builder: LayerBuilder, names: Sequence[str], outputs: int, inputs: int) -> Linear:
    matrices = [builder.weights.matrix(f"{name}.weight", outputs, inputs) for name in names]
    return builder.pack(matrices, [builder.weights.vector(f"{name}.bias", outputs) for name in names])


def build_norm(spec: EncoderSpec, builder: LayerBuilder, name: str) -> LayerNorm:
    weight = builder.weights.vector(f"{name}.weight", builder.hidden_size)
    bias = builder.weights.vector(f"{name}.bias", builder.hidden_size)
    return LayerNorm(builder.on_device(weight), builder.on_device(bias), spec.layer_norm_eps)


def embedding_table(kernels: Kernels, rows: Tensor) -> Tensor:
    """Copy the rows into the layout that activations have, because the `gather` kernel reads only that layout."""
    return kernels.matrix(len(rows), rows.shape[1], kernels.dtype).copy_(rows)
