"""Gated DeltaNet. Each head keeps a matrix that maps keys to values, and corrects that matrix at every token."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from chairlift.engine.messages import CacheGroup
from chairlift.engine.model.builder import CacheIndex, LayerBuilder
from chairlift.engine.model.context import Allocator, ForwardContext
from chairlift.engine.model.lora import LoraTarget
from chairlift.engine.model.model import CacheSpec
from chairlift.engine.model.projections import AnyLinear
from chairlift.engine.model.specs.delta_net import DeltaNetSpec
from chairlift.kernels.interface import SILU, Batch, DeltaRule, Kernels, Norm, Rows


@dataclass(frozen=True)
class DeltaNet:
    """A `decoder.RecurrentSublayer`: `advance_state` is separate, so that it can be rerun on accepted draft tokens."""

    norm: Norm
    qkv_gate: AnyLinear  # Queries, keys, values and the output gate.
    rates: AnyLinear  # For each head, how strongly a token writes to the state, and how fast the state decays.
    rule: DeltaRule
    head_norm: Norm
    output: AnyLinear
    cache_index: CacheIndex

    needs_all_tokens: ClassVar[bool] = True  # Every token updates the state, sampled or not.

    @property
    def state_input_widths(self) -> list[int]:
        return [self.qkv_gate.outputs, self.rates.outputs]

    def forward(self, context: ForwardContext) -> None:
        kernels = context.kernels
        normed = context.add_norm(self.norm)
        qkv_gate, rates = self.state_inputs(context)
        context.project(normed, self.qkv_gate, qkv_gate)
        context.project(normed, self.rates, rates)
        head_outputs = self.advance_state(kernels, [qkv_gate, rates], context.batch, context.caches, context.allocate)
        kernels.normalise(head_outputs, self.head_norm)
        kernels.modulate(head_outputs, qkv_gate.last(self.output.inputs), SILU)  # Multiplies by SiLU(the output gate).
        context.project(head_outputs, self.output, context.residual_update)

    def state_inputs(self, context: ForwardContext) -> list[Rows]:
        return [context.buffer("projected", self.qkv_gate.outputs), context.buffer("rates", self.rates.outputs)]

    def advance_state(
        self, kernels: Kernels, inputs: list[Rows], batch: Batch, caches: list[Tensor], allocate: Allocator
    ) -> Rows:
        qkv_gate, rates = inputs
        out = Rows(allocate("scratch", self.output.inputs, kernels.dtype)[: len(qkv_gate.data)], qkv_gate.live)
        cache = caches[self.cache_index.cache]
        kernels.gated_delta_rule(qkv_gate, rates, self.rule, batch.for_group(self.cache_index.group), cache, out)
        return out


def build(spec: DeltaNetSpec, builder: LayerBuilder, layer: int, norm: Norm) -> DeltaNet:
    name = f"layers.{layer}.delta_net"
    weights = builder.weights
    hidden_size = builder.hidden_size
    qkv_widths = [spec.key_width, spec.key_width, spec.value_width]
    rule = build_rule(spec, builder, name, qkv_widths)
    qkv = weights.matrix(f"{name}.in_proj_qkv.weight", sum(qkv_widths), hidden_size, parts=qkv_widths)
    gate = weights.matrix(f"{name}.in_proj_z.weight", spec.value_width, hidden_size)
    write_rate = weights.matrix(f"{name}.in_proj_b.weight", spec.value_heads, hidden_size)
    forget_rate = weights.matrix(f"{name}.in_proj_a.weight", spec.value_heads, hidden_size)
    qkv_gate_lora = LoraTarget(f"{name}.in_proj_qkv", qkv_widths), LoraTarget(f"{name}.in_proj_z", [spec.value_width])
    rates_lora = [LoraTarget(f"{name}.{module}", [spec.value_heads]) for module in ("in_proj_b", "in_proj_a")]
    # The model's other norms multiply by `norm_offset` + weight. This norm multiplies by its weight alone.
    head_norm_weight = builder.on_device(weights.vector(f"{name}.head_norm.weight", spec.value_size))
    return DeltaNet(
        norm=norm,
        qkv_gate=builder.with_lora(builder.fuse([qkv, gate]), *qkv_gate_lora),
        rates=builder.with_lora(builder.pack_as_stored([write_rate, forget_rate]), *rates_lora),
        rule=rule,
        head_norm=Norm(head_norm_weight, builder.config.rms_norm_eps),
        output=builder.output_projection_with_lora(f"{name}.out_proj", spec.value_width),
        cache_index=builder.add_cache(layer, CacheSpec(CacheGroup("state"), builder.kernels.delta_rule_block(rule))),
    )


def build_rule(spec: DeltaNetSpec, builder: LayerBuilder, name: str, qkv_widths: list[int]) -> DeltaRule:
    channels = sum(qkv_widths)
    conv = builder.weights.vector(f"{name}.conv.weight", channels, 1, spec.conv_size, parts=qkv_widths)
    log_decay = builder.weights.vector(f"{name}.log_decay", spec.value_heads)
    return DeltaRule(
        key_heads=spec.key_heads,
        value_heads=spec.value_heads,
        key_size=spec.key_size,
        value_size=spec.value_size,
        taps=builder.kernels.matrix(spec.conv_size, channels, torch.float32).copy_(conv[:, 0].T),  # Filter weights.
        decay=builder.on_device(-log_decay.float().exp()),
        rate_bias=builder.on_device(builder.weights.vector(f"{name}.rate_bias", spec.value_heads)),
    )
