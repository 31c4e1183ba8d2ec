"""A layer of the vision tower, in two halves that meet at its attention.

Only attention mixes patches, so each half can run on a few patches at a time. A "stage" is one layer's `finish` and the
next layer's `start`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from chairlift.engine.model.builder import ACTIVATIONS, LayerBuilder
from chairlift.engine.model.specs.tower import TowerSpec
from chairlift.engine.model.tower_pass import TowerPass
from chairlift.kernels.interface import NO_ACTIVATION, Heads, LayerNorm, Linear, Norm, Rotation, Rows
from chairlift.kernels.weight import Weight

Limits = tuple[float, float]  # The lowest and the highest value.
AnyNorm = Norm | LayerNorm


class ClippedLinear(NamedTuple):
    """Gemma's projection whose inputs and outputs are clamped to limits that the checkpoint stores."""

    linear: Linear
    input_limits: Limits
    output_limits: Limits


class Projection(NamedTuple):
    """Matrices that read the same input, and write their outputs side by side. They are one part unless clipped."""

    parts: Sequence[Linear | ClippedLinear]

    @property
    def linears(self) -> list[Linear]:
        return [part.linear if isinstance(part, ClippedLinear) else part for part in self.parts]

    def apply(self, tower_pass: TowerPass, x: Rows, out: Rows | str) -> Rows:
        """`out` is the buffer for the result, or a name for that buffer."""
        kernels = tower_pass.kernels
        widths = [linear.outputs for linear in self.linears]
        if isinstance(out, str):
            out = tower_pass.patch_buffer(out, sum(widths))
        for part, columns in zip(self.parts, torch.split(out.data, widths, dim=1), strict=True):
            result = replace(out, data=columns)
            if isinstance(part, ClippedLinear):
                clamped = tower_pass.patch_buffer("clamped", part.linear.inputs)
                kernels.clamp(x, *part.input_limits, clamped)
                kernels.project(clamped, part.linear, result)
                kernels.clamp(result, *part.output_limits, result)
            else:
                kernels.project(x, part, result)
        return out


@dataclass(frozen=True)
class TowerLayer:
    spec: TowerSpec
    cache_index: int  # Which of `TileState.caches` holds this layer's keys and values.
    attention_norm: AnyNorm
    qkv: Projection
    head_norms: Sequence[Norm]  # For the queries, keys and values, or empty.
    output: Projection
    attention_output_norm: Norm | None
    mlp_norm: AnyNorm
    gate: Projection | None  # None if the MLP has no gate, or if the gate is fused into `up`.
    up: Projection
    down: Projection
    mlp_output_norm: Norm | None

    @property
    def weight_counts(self) -> tuple[int, int]:
        """How many weights a patch is multiplied by before attention, and after it."""
        after_attention = [
            linear for each in (self.output, self.gate, self.up, self.down) if each for linear in each.linears
        ]
        return sum(map(count_weights, self.qkv.linears)), sum(map(count_weights, after_attention))

    def start(self, tower_pass: TowerPass, heads: Heads, residual: Rows, update: Rows) -> None:
        """Add `update` to `residual`, and save the sum, the queries, the keys and the values for the next stage."""
        state = tower_pass.state
        add_norm(tower_pass, residual, update, self.attention_norm)
        qkv = self.qkv.apply(tower_pass, update, "qkv")
        query_norm, key_norm, value_norm = self.head_norms or (None, None, None)
        rotation = Rotation(state.rope_table, query_norm, key_norm, value_norm)
        tower_pass.kernels.rotate_and_store(qkv, heads, rotation, tower_pass.batch, state.caches[self.cache_index])
        tower_pass.save(residual, state.residual)
        tower_pass.save(qkv, state.queries)

    def finish(self, tower_pass: TowerPass, heads: Heads, residual: Rows, update: Rows) -> None:
        """Run attention and the MLP. The layer's output is `residual` plus `update`."""
        kernels = tower_pass.kernels
        state = tower_pass.state
        queries = tower_pass.patch_buffer("queries", heads.queries * heads.size)
        attended = tower_pass.patch_buffer("attended", heads.queries * heads.size)
        tower_pass.restore(state.residual, residual)
        tower_pass.restore(state.queries, queries)
        plan = kernels.plan_attention(heads, tower_pass.batch)
        kernels.attend(queries, heads, tower_pass.batch, plan, state.caches[self.cache_index], attended)
        self.output.apply(tower_pass, attended, update)
        if self.attention_output_norm:
            kernels.normalise(update, self.attention_output_norm)

        add_norm(tower_pass, residual, update, self.mlp_norm)
        self.down.apply(tower_pass, self._mlp_up_and_activate(tower_pass, update), update)
        if self.mlp_output_norm:
            kernels.normalise(update, self.mlp_output_norm)

    def _mlp_up_and_activate(self, tower_pass: TowerPass, x: Rows) -> Rows:
        """The first half of the MLP, with its activation."""
        intermediate = self.up.apply(tower_pass, x, "intermediate")
        if not self.spec.gated:
            tower_pass.kernels.gelu(intermediate, approximate=True)
        elif self.gate:
            gates = self.gate.apply(tower_pass, x, "gates")
            if self.spec.activation == "exact_gelu":
                tower_pass.kernels.gelu(gates)
            tower_pass.kernels.modulate(intermediate, gates, ACTIVATIONS.get(self.spec.activation, NO_ACTIVATION))
        return intermediate


def add_norm(tower_pass: TowerPass, residual: Rows, update: Rows, norm: AnyNorm) -> None:
    """residual += update; update = norm(residual)"""
    if isinstance(norm, LayerNorm):
        tower_pass.kernels.add_layer_norm(residual, update, norm, keeps_sum=True)
    else:
        tower_pass.kernels.add_norm(residual, update, residual, norm)


def count_weights(linear: Linear) -> int:
    return linear.inputs * linear.outputs * (2 if linear.gate_activation else 1)


class StoredLinear(NamedTuple):
    matrix: Weight
    biases: list[torch.Tensor]  # One bias, or none.
    limits: list[Limits]  # The inputs' limits and the outputs' limits. Empty if the projection is not clipped.


def build_layer(spec: TowerSpec, builder: LayerBuilder, index: int) -> TowerLayer:
    name = f"layers.{index}"
    weights = builder.weights
    hidden_size = spec.hidden_size

    def read(module: str, outputs: int, inputs: int) -> StoredLinear:
        def read_limits(side: str) -> Limits:
            low, high = (float(weights.vector(f"{name}.{module}.{side}_{end}")) for end in ("min", "max"))
            return low, high

        return StoredLinear(
            matrix=weights.matrix(f"{name}.{module}.weight", outputs, inputs),
            biases=[weights.vector(f"{name}.{module}.bias", outputs)] if spec.bias else [],
            limits=[read_limits("input"), read_limits("output")] if spec.clipped else [],
        )

    def output_norm(sublayer: str) -> Norm | None:
        norm_name = f"{name}.{sublayer}_output_norm"
        return build_rms_norm(builder, norm_name, hidden_size, spec.norm_eps) if spec.output_norms else None

    attention_width = spec.heads * spec.head_size
    if f"{name}.attention.qkv_proj.weight" in weights:
        qkv = [read("attention.qkv_proj", 3 * attention_width, hidden_size)]
    else:
        queries, keys, values = (read(f"attention.{part}_proj", attention_width, hidden_size) for part in "qkv")
        qkv = [in_rotation_order(spec, queries), in_rotation_order(spec, keys), values]

    up = read("mlp.up_proj", spec.intermediate_size, hidden_size)
    gates = [read("mlp.gate_proj", spec.intermediate_size, hidden_size)] if spec.gated else []
    fused_activation = ACTIVATIONS.get(spec.activation) if spec.gated and not spec.clipped else None
    return TowerLayer(
        spec=spec,
        cache_index=index % 2,  # Layers alternate between the two caches of `TileState`.
        attention_norm=build_norm(spec, builder, f"{name}.attention_norm", hidden_size, spec.norm_eps),
        qkv=pack(builder, qkv),
        head_norms=build_head_norms(spec, builder, f"{name}.attention") if spec.head_norms else (),
        output=pack_output(builder, read("attention.o_proj", hidden_size, attention_width)),
        attention_output_norm=output_norm("attention"),
        mlp_norm=build_norm(spec, builder, f"{name}.mlp_norm", hidden_size, spec.norm_eps),
        gate=pack(builder, gates) if gates and not fused_activation else None,
        up=pack(builder, [*gates, up], fused_activation) if fused_activation else pack(builder, [up]),
        down=pack_output(builder, read("mlp.down_proj", hidden_size, spec.intermediate_size)),
        mlp_output_norm=output_norm("mlp"),
    )


def pack(builder: LayerBuilder, parts: list[StoredLinear], gate_activation: int = NO_ACTIVATION) -> Projection:
    if parts[0].limits:
        return Projection([ClippedLinear(builder.pack([part.matrix], part.biases), *part.limits) for part in parts])
    biases = [bias for part in parts for bias in part.biases]
    return Projection([builder.pack([part.matrix for part in parts], biases, gate_activation)])


def pack_output(builder: LayerBuilder, stored: StoredLinear) -> Projection:
    linear = builder.pack_output(stored.matrix, stored.biases)
    return Projection([ClippedLinear(linear, *stored.limits) if stored.limits else linear])


def rotation_order(spec: TowerSpec) -> list[int]:
    """The order of a head's elements for our RoPE, which pairs i with i + head_size / 2, and has y's pairs before x's.

    In the layout "halves", a head's quarters are stored as (x, partners of x, y, partners of y).
    """
    if spec.rope_layout != "halves":
        return list(range(spec.head_size))
    quarter = spec.head_size // 4
    return [stored * quarter + offset for stored in (2, 0, 3, 1) for offset in range(quarter)]


def in_rotation_order(spec: TowerSpec, stored: StoredLinear) -> StoredLinear:
    """Reorder the outputs of the query or key projection. Both get the same order, so the scores do not change."""
    order = [head * spec.head_size + element for head in range(spec.heads) for element in rotation_order(spec)]
    matrix = stored.matrix.map_rows(lambda rows: rows[order])
    return stored._replace(matrix=matrix, biases=[bias[order] for bias in stored.biases])


def build_head_norms(spec: TowerSpec, builder: LayerBuilder, name: str) -> list[Norm]:
    norms = [build_rms_norm(builder, f"{name}.{part}_norm", spec.head_size, spec.norm_eps) for part in "qk"]
    value_norm = Norm(builder.on_device(torch.ones(spec.head_size)), spec.norm_eps)
    return [*(replace(norm, weight=norm.weight[rotation_order(spec)]) for norm in norms), value_norm]


def build_norm(spec: TowerSpec, builder: LayerBuilder, name: str, width: int, epsilon: float) -> AnyNorm:
    if spec.rms_norms:
        return build_rms_norm(builder, name, width, epsilon)
    weight, bias = (builder.on_device(builder.weights.vector(f"{name}.{part}", width)) for part in ("weight", "bias"))
    return LayerNorm(weight, bias, epsilon)


def build_rms_norm(builder: LayerBuilder, name: str, width: int, epsilon: float) -> Norm:
    return Norm(builder.on_device(builder.weights.vector(f"{name}.weight", width)), epsilon)
