"""Gemma's feed-forward with experts: the sum of an MLP and an MoE, each with its own input and output norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.layers import mlp, moe
from chairlift.engine.model.specs.mlp_and_moe import MlpAndMoESpec
from chairlift.kernels.interface import Norm, Rows


@dataclass(frozen=True)
class MlpAndMoE:
    dense: mlp.Mlp
    dense_output_norm: Norm
    router_norm: Norm  # The router and the experts read the residual stream through different norms.
    routed: moe.MoE
    routed_output_norm: Norm
    identity_norm: Norm  # A norm that changes nothing, so that the `add_norm` kernel can be used just to add.
    all_reduce: Callable[[Rows], None] | None

    needs_all_tokens: ClassVar[bool] = False  # In the last layer, it may run on only the sampled tokens.

    def forward(self, context: ForwardContext) -> None:
        kernels = context.kernels
        hidden_size = self.dense.down.outputs
        dense_output = context.buffer("dense output", hidden_size)
        intermediate = context.add_norm_project(self.dense.norm, self.dense.gate_up)
        context.project(intermediate, self.dense.down, dense_output)

        normed = context.residual_update  # This buffer is free until the experts write their output.
        kernels.normalise(context.residual, self.router_norm, out=normed)
        scores = self.routed.score(context, normed)
        kernels.normalise(context.residual, self.routed.norm, out=normed)
        kernels.mix_experts(normed, scores, self.routed.experts, context.residual_update)

        if self.all_reduce:
            self.all_reduce(dense_output)
            self.all_reduce(context.residual_update)
        kernels.normalise(dense_output, self.dense_output_norm)
        kernels.normalise(context.residual_update, self.routed_output_norm)
        total = context.buffer("both outputs", hidden_size, torch.float32)  # Written, but never read.
        kernels.add_norm(dense_output, context.residual_update, total, self.identity_norm)  # residual_update += dense


def build(spec: MlpAndMoESpec, builder: LayerBuilder, layer: int, norm: Norm) -> MlpAndMoE:
    name = f"layers.{layer}"
    hidden_size = builder.hidden_size
    router_scale = builder.on_device(builder.weights.vector(f"{name}.moe.router_scale", hidden_size))
    return MlpAndMoE(
        dense=mlp.build(spec.mlp, builder, layer, norm),
        dense_output_norm=builder.norm(f"{name}.mlp.output_norm"),
        router_norm=Norm(router_scale / hidden_size**0.5, norm.epsilon),
        routed=moe.build(spec.moe, builder, layer, builder.norm(f"{name}.moe.input_norm"), router_has_lora=True),
        routed_output_norm=builder.norm(f"{name}.moe.output_norm"),
        identity_norm=Norm.identity(builder.on_device(torch.ones(hidden_size))),
        all_reduce=builder.all_reduce,
    )
