"""Attention over the paged KV cache (PagedAttention), with its projections and RoPE."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from chairlift.engine.messages import CacheGroup
from chairlift.engine.model.builder import CacheIndex, LayerBuilder
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.lora import LoraTarget
from chairlift.engine.model.model import CacheSpec
from chairlift.engine.model.projections import AnyLinear
from chairlift.engine.model.rope import query_scales, rotated_pairs
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.kernels.interface import SIGMOID, Heads, Norm, Rotation, Rows
from chairlift.kernels.weight import Weight

HeadElements = slice | list[int]  # Indices of elements within one head.


@dataclass(frozen=True)
class Attention:
    norm: Norm
    qkv: AnyLinear  # Gives the queries, then keys and values if the layer has its own cache, then any output gate.
    heads: Heads
    rotation: Rotation
    has_output_gate: bool
    output: AnyLinear
    cache_index: CacheIndex
    mrope_section: tuple[int, int, int] | None  # As in `AttentionSpec`. `runner/image_positions.py` applies it.

    needs_all_tokens: ClassVar[bool] = True  # Every token's key and value must reach the cache.

    def forward(self, context: ForwardContext) -> None:
        kernels = context.kernels
        batch = context.batch.for_group(self.cache_index.group)
        cache = context.caches[self.cache_index.cache]
        qkv = self.project_qkv(context)
        attended = context.buffer("scratch", self.output.inputs)
        plan = context.attention_plan(self.heads, self.cache_index.group)
        kernels.rotate_and_attend(qkv, self.heads, self.rotation, batch, plan, cache, attended)
        if self.has_output_gate:
            kernels.modulate(attended, qkv.last(self.output.inputs), SIGMOID)  # attended *= sigmoid(gate)
        context.project(attended, self.output, context.residual_update)

    def project_qkv(self, context: ForwardContext) -> Rows:
        return context.add_norm_project(self.norm, self.qkv)


class QkvPart(NamedTuple):
    matrix: Weight
    bias: Tensor | None
    target: LoraTarget

    def select(self, heads: int, selection: HeadElements) -> "QkvPart":
        """Keep the selected rows of each head, in the order of the selection."""

        def select_rows(rows: Tensor) -> Tensor:
            by_head = rows.view(heads, -1, *rows.shape[1:])
            return by_head[:, selection].flatten(0, 1)

        bias = None if self.bias is None else select_rows(self.bias)
        return QkvPart(self.matrix.map_rows(select_rows), bias, replace(self.target, select=select_rows))


def build(spec: AttentionSpec, builder: LayerBuilder, layer: int, norm: Norm) -> Attention:
    name = f"layers.{layer}.attention"
    heads = Heads(
        queries=spec.heads,
        kv=spec.kv_heads,
        size=spec.head_size,
        window=spec.window,
        scale=spec.scale,
        sinks=builder.on_device(builder.weights.vector(f"{name}.sinks", spec.heads)) if spec.sinks else None,
        sees_whole_images=spec.sees_whole_images,
        skips_first_key=spec.skips_first_key,
    )
    if spec.kv_source_layer is None:
        group = CacheGroup("window", spec.window) if spec.window else CacheGroup("full")
        # A span is the part of one sequence's query tokens that an attention kernel takes as one work item.
        cache = CacheSpec(group, builder.kernels.kv_block(heads), builder.kernels.span_tokens(heads))
        cache_index = builder.add_cache(layer, cache)
    else:
        cache_index = builder.cache_by_layer[spec.kv_source_layer]
        for unused in ("k_proj", "k_norm", "v_proj", "v_norm"):  # Some checkpoints store these unused tensors.
            builder.weights.skip(f"{name}.{unused}")
    return Attention(
        norm=norm,
        qkv=build_qkv(spec, builder, name),
        heads=heads,
        rotation=build_rotation(spec, builder, name),
        has_output_gate=spec.output_gate,
        output=builder.output_projection_with_lora(f"{name}.o_proj", spec.heads * spec.head_size, spec.output_bias),
        cache_index=cache_index,
        mrope_section=spec.mrope_section,
    )


def build_qkv(spec: AttentionSpec, builder: LayerBuilder, name: str) -> AnyLinear:
    def read(projection: str, rows: int) -> QkvPart:
        matrix = builder.weights.matrix(f"{name}.{projection}.weight", rows, spec.input_size or builder.hidden_size)
        bias = builder.weights.vector(f"{name}.{projection}.bias", rows) if spec.qkv_bias else None
        return QkvPart(matrix, bias, LoraTarget(f"{name}.{projection}", [rows]))

    order = rotation_order(spec)
    query_rows = spec.heads * spec.head_size
    kv_rows = spec.kv_heads * spec.head_size
    # With an output gate, each head's rows of q_proj are its query and then its gate.
    queries = read("q_proj", 2 * query_rows if spec.output_gate else query_rows)
    parts = [queries.select(spec.heads, order)]
    if spec.has_own_cache:
        keys = read("k_proj", kv_rows)
        values = keys if spec.value_is_key else read("v_proj", kv_rows)
        parts += [keys.select(spec.kv_heads, order), values]
    if spec.output_gate:
        parts.append(queries.select(spec.heads, slice(spec.head_size, None)))
    biases = [part.bias for part in parts if part.bias is not None]
    qkv = builder.fuse([part.matrix for part in parts], biases)
    return builder.with_lora(qkv, *(part.target for part in parts))


def build_rotation(spec: AttentionSpec, builder: LayerBuilder, name: str) -> Rotation:
    def head_norm(part: str) -> Norm:
        norm = builder.norm(f"{name}.{part}", spec.head_size)
        return replace(norm, weight=norm.weight[rotation_order(spec)])

    value_norm = None
    if spec.value_norm:
        value_norm = Norm(builder.on_device(torch.ones(spec.head_size)), builder.config.rms_norm_eps)
    table = builder.rope_table(spec.rope, spec.head_size)
    scales = builder.on_device(query_scales(spec.rope, spec.query_beta, len(table))) if spec.query_beta else None
    return Rotation(
        table=table,
        query_norm=head_norm("q_norm") if spec.qk_norm else None,
        key_norm=head_norm("k_norm") if spec.qk_norm and spec.has_own_cache else None,
        value_norm=value_norm,
        writes_kv_cache=spec.has_own_cache,
        query_scales=scales,
        positions_per_scale=spec.rope.original_max_position_embeddings,
    )


def rotation_order(spec: AttentionSpec) -> HeadElements:
    """The order in which the kernels need the elements of a query or a key.

    The kernels pair element i with element i + head_size / 2, but partial RoPE pairs it with element i + `pairs`. So we
    move each partner to the head's second half. Queries and keys are permuted alike, so the scores do not change.
    """
    size = spec.head_size
    pairs = rotated_pairs(spec.rope, size)
    if 2 * pairs == size or spec.rope.rope_type == "proportional":
        return slice(size)
    first_of_pairs = range(pairs)
    second_of_pairs = range(pairs, 2 * pairs)
    unrotated = range(2 * pairs, size)
    half = len(unrotated) // 2
    return [*first_of_pairs, *unrotated[:half], *second_of_pairs, *unrotated[half:]]
