"""The one vision transformer, for every family. `specs/tower.py` defines its terms.

Only attention mixes patches, so a tile's work is cut into stages at each layer's attention. Stage 0 embeds the patches.
Stage n runs layer n - 1 from its attention on. Each stage ends by computing the next layer's queries, keys and values,
and the last stage ends with the connector. A stage can run on any range of patches, once the stage before it has run on
all of them. That lets the scheduler cut a tile into pieces as small as the latency target needs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.context import Allocator
from chairlift.engine.model.encoder import build_linear
from chairlift.engine.model.specs.tower import COLOURS, TowerSpec
from chairlift.kernels.interface import Batch, Heads, Kernels, LayerNorm, Linear, Norm, Rotation, Rows
from chairlift.kernels.weight import Weight


class TileState(NamedTuple):
    """What one stage leaves for the next, with a row for each patch of the tile."""

    residual: Tensor  # [patches, hidden size] float32
    queries: Tensor  # [patches, heads * head size]
    caches: list[Tensor]  # Two paged KV caches. A stage reads one while it writes the next layer's keys to the other.
    rope_table: Tensor  # [patches, 2 * rotated pairs], as `Rotation.table`


@dataclass(frozen=True)
class TowerPass:
    """The inputs and buffers of one stage's run on a range of patches."""

    kernels: Kernels
    batch: Batch  # Its tokens are the patches, and its positions are their indices in the tile.
    state: TileState
    token_count: Tensor  # [1] int32: how many image tokens the patches make.
    token_patches: Tensor  # [patches per token, tokens] int32: the rows of each image token's patches in the batch.
    allocate_for_patches: Allocator
    allocate_for_tokens: Allocator

    def patch_buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Rows:
        return Rows(self.allocate_for_patches(name, width, dtype or self.kernels.dtype), self.batch.token_count)

    def token_buffer(self, name: str, width: int) -> Rows:
        return Rows(self.allocate_for_tokens(name, width, self.kernels.dtype), self.token_count)

    def buffer_like(self, rows: Rows, name: str, width: int) -> Rows:
        """A buffer with a row for each patch, or with a row for each image token, whichever `rows` has."""
        return self.token_buffer(name, width) if rows.live is self.token_count else self.patch_buffer(name, width)

    def restore(self, saved: Tensor, out: Rows) -> None:
        """Copy this range's rows out of a tensor of `state`."""
        self.kernels.gather(Rows(saved, out.live), self.batch.positions, out)

    def save(self, rows: Rows, saved: Tensor) -> None:
        """Copy the leading columns of this range's rows into a tensor of `state`."""
        self.kernels.scatter(rows, self.batch.positions, saved)


@dataclass(frozen=True)
class TowerLayer:
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Connector:
    """Turns the patches' last hidden states into the embeddings of image tokens."""

    steps: list[Callable[[TowerPass, Rows], Rows]]  # A step may overwrite its input.
    weights_per_patch: int

    def forward(self, work: TowerPass, rows: Rows) -> Rows:
        for step in self.steps:
            rows = step(work, rows)
        return rows


@dataclass(frozen=True)
class Tower:
    spec: TowerSpec
    heads: Heads
    patch_embedding: Linear
    position_embedding: Tensor  # [position rows, hidden size] float32
    layers: list[TowerLayer]
    identity_norm: Norm
    connector: Connector
    embedding_size: int  # The decoder's hidden size.

    @property
    def stage_weights(self) -> list[int]:
        """For each stage, the number of weights that a patch is multiplied by."""
        layer = self.layers[0]
        qkv = count_weights(layer.qkv)
        rest = sum(map(count_weights, (layer.output, layer.up, layer.down)))
        middle_stages = [rest + qkv] * (len(self.layers) - 1)
        return [count_weights(self.patch_embedding) + qkv, *middle_stages, rest + self.connector.weights_per_patch]

    def input_buffers(self, work: TowerPass) -> tuple[Rows, Rows]:
        """The caller fills these buffers for stage 0: the patches' normalised pixels, and their position embeddings."""
        pixels = work.patch_buffer("pixels", self.spec.patch_values)
        return pixels, work.patch_buffer("residual", self.spec.hidden_size, torch.float32)

    def run_stage(self, stage: int, work: TowerPass) -> Rows | None:
        """The last stage returns the embeddings of the range's image tokens."""
        pixels, residual = self.input_buffers(work)
        update = work.patch_buffer("update", self.spec.hidden_size)  # What is yet to be added to `residual`.
        if stage == 0:
            work.kernels.project(pixels, self.patch_embedding, update)
        else:
            self._finish_layer(stage - 1, work, residual, update)
        if stage < len(self.layers):
            self._start_layer(stage, work, residual, update)
            return None
        work.kernels.add_norm(residual, update, residual, self.identity_norm)  # This leaves the sum in `update`.
        return self.connector.forward(work, update)

    def _start_layer(self, index: int, work: TowerPass, residual: Rows, update: Rows) -> None:
        kernels = work.kernels
        layer = self.layers[index]
        state = work.state
        qkv = work.patch_buffer("qkv", layer.qkv.outputs)
        kernels.add_layer_norm(residual, update, layer.attention_norm, keeps_sum=True)
        kernels.project(update, layer.qkv, qkv)
        kernels.rotate_and_store(qkv, self.heads, Rotation(state.rope_table), work.batch, state.caches[index % 2])
        work.save(residual, state.residual)
        work.save(qkv, state.queries)

    def _finish_layer(self, index: int, work: TowerPass, residual: Rows, update: Rows) -> None:
        kernels = work.kernels
        layer = self.layers[index]
        state = work.state
        queries = work.patch_buffer("queries", layer.output.inputs)
        attended = work.patch_buffer("attended", layer.output.inputs)
        work.restore(state.residual, residual)
        work.restore(state.queries, queries)
        plan = kernels.plan_attention(self.heads, work.batch)
        kernels.attend(queries, self.heads, work.batch, plan, state.caches[index % 2], attended)
        kernels.project(attended, layer.output, update)

        intermediate = work.patch_buffer("intermediate", layer.up.outputs)
        kernels.add_layer_norm(residual, update, layer.mlp_norm, keeps_sum=True)
        kernels.project(update, layer.up, intermediate)
        kernels.gelu(intermediate, approximate=True)
        kernels.project(intermediate, layer.down, update)


def count_weights(linear: Linear) -> int:
    return linear.inputs * linear.outputs * (2 if linear.gate_activation else 1)


def build_tower(spec: TowerSpec, builder: LayerBuilder) -> Tower:
    """`builder` has the tower's weights and the decoder's config."""
    weights = builder.weights
    hidden_size = spec.hidden_size
    convolution = weights.vector("patch_embedding.weight", hidden_size, COLOURS, spec.patch_size, spec.patch_size)
    patch_bias = weights.vector("patch_embedding.bias", hidden_size)
    positions = weights.vector("position_embedding.weight", spec.position_rows, hidden_size)
    tower = Tower(
        spec=spec,
        heads=Heads(spec.heads, spec.heads, spec.head_size, sees_whole_images=True, keeps_kv_unquantized=True),
        patch_embedding=builder.pack_as_stored([Weight.dense(convolution.flatten(1))], [patch_bias]),
        position_embedding=builder.on_device(positions),
        layers=[build_layer(spec, builder, f"layers.{index}") for index in range(spec.layers)],
        identity_norm=Norm.identity(builder.on_device(torch.ones(hidden_size))),
        connector=build_connector(spec, builder, "connector"),
        embedding_size=builder.hidden_size,
    )
    weights.check_all_used()
    return tower


def build_layer(spec: TowerSpec, builder: LayerBuilder, name: str) -> TowerLayer:
    hidden_size = spec.hidden_size
    attention_width = spec.heads * spec.head_size

    def output_projection(module: str, inputs: int) -> Linear:
        matrix = builder.weights.matrix(f"{name}.{module}.weight", hidden_size, inputs)
        return builder.pack_output(matrix, [builder.weights.vector(f"{name}.{module}.bias", hidden_size)])

    return TowerLayer(
        attention_norm=build_norm(spec, builder, f"{name}.attention_norm", hidden_size),
        qkv=build_linear(builder, [f"{name}.attention.{part}_proj" for part in "qkv"], attention_width, hidden_size),
        output=output_projection("attention.o_proj", attention_width),
        mlp_norm=build_norm(spec, builder, f"{name}.mlp_norm", hidden_size),
        up=build_linear(builder, [f"{name}.mlp.up_proj"], spec.intermediate_size, hidden_size),
        down=output_projection("mlp.down_proj", spec.intermediate_size),
    )


def build_norm(spec: TowerSpec, builder: LayerBuilder, name: str, width: int) -> LayerNorm:
    weight, bias = (builder.on_device(builder.weights.vector(f"{name}.{part}", width)) for part in ("weight", "bias"))
    return LayerNorm(weight, bias, spec.norm_eps)


def build_connector(spec: TowerSpec, builder: LayerBuilder, name: str) -> Connector:
    steps: list[Callable[[TowerPass, Rows], Rows]] = []
    width = spec.hidden_size
    weight_count = 0
    for step in spec.connector:
        if step == "norm":
            steps.append(functools.partial(normalise, build_norm(spec, builder, f"{name}.norm", width)))
        elif step == "merge":
            steps.append(merge_patches)
            width *= spec.patches_per_token
        else:
            linear = builder.pack_output(builder.weights.matrix(f"{name}.first.weight", builder.hidden_size, width))
            steps.append(functools.partial(project, linear))
            width = linear.outputs
            weight_count += count_weights(linear)
    return Connector(steps, weight_count // spec.patches_per_token)


def normalise(norm: LayerNorm, work: TowerPass, rows: Rows) -> Rows:
    zeros = work.buffer_like(rows, "zeros", len(norm.weight))  # Nothing writes to this buffer.
    work.kernels.add_layer_norm(rows, zeros, norm)
    return rows


def merge_patches(work: TowerPass, rows: Rows) -> Rows:
    """Lay the rows of each image token's patches end to end."""
    width = rows.data.shape[1]
    merged = work.token_buffer("merged", len(work.token_patches) * width)
    for patch_rows, columns in zip(work.token_patches, merged.data.split(width, dim=1), strict=True):
        work.kernels.gather(rows, patch_rows, replace(merged, data=columns))
    return merged


def project(linear: Linear, work: TowerPass, rows: Rows) -> Rows:
    out = work.buffer_like(rows, f"projected by {id(linear)}", linear.outputs)
    work.kernels.project(rows, linear, out)
    return out
