"""A mixture of experts (MoE). A layer's experts are stacked, into one matrix for each projection."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.layers.expert_weights import ExpertWeights, read_biases, read_expert, read_routed_experts
from chairlift.engine.model.lora import LoraTarget
from chairlift.engine.model.projections import AnyLinear
from chairlift.engine.model.specs.moe import MoESpec
from chairlift.kernels.interface import EXPERT_ALIGNMENT, SIGMOID, Experts, Norm, Rows
from chairlift.kernels.weight import Weight, are_alike, concatenate
from chairlift.kernels.weight_format import round_up


@dataclass(frozen=True)
class SharedExpert:
    """The expert that every token goes through, for when it cannot be stacked with the routed experts."""

    gate_up: AnyLinear
    score: AnyLinear  # Gives the token's gate score for this expert, repeated to the intermediate width.
    down: AnyLinear

    def forward(self, context: ForwardContext, normed: Rows) -> Rows:
        intermediate = context.buffer("projected", self.down.inputs)
        scores = context.buffer("scratch", self.down.inputs)
        out = context.buffer("shared expert", self.down.outputs)
        context.project(normed, self.gate_up, intermediate)
        context.project(normed, self.score, scores)
        context.kernels.modulate(intermediate, scores, SIGMOID)  # intermediate *= sigmoid(scores)
        context.project(intermediate, self.down, out)
        return out


@dataclass(frozen=True)
class MoE:
    norm: Norm
    router: AnyLinear
    experts: Experts
    shared_expert: SharedExpert | None  # None if the model has no shared expert, or if it is stacked in `experts`.

    needs_all_tokens: ClassVar[bool] = False  # In the last layer, it may run on only the sampled tokens.

    def forward(self, context: ForwardContext) -> None:
        normed = context.add_norm(self.norm)
        scores = self.score(context, normed)
        shared_output = self.shared_expert.forward(context, normed) if self.shared_expert else None
        context.kernels.mix_experts(normed, scores, self.experts, context.residual_update, plus=shared_output)

    def score(self, context: ForwardContext, normed: Rows) -> Rows:
        scores = context.buffer("scores", self.router.outputs, torch.float32)
        context.project(normed, self.router, scores)
        return scores


class ExpertSlice(NamedTuple):
    """One entry of the stack: a routed expert, or the slice of a wider shared expert that begins at `start`."""

    expert: ExpertWeights
    start: int


def build(spec: MoESpec, builder: LayerBuilder, layer: int, norm: Norm, router_has_lora: bool = False) -> MoE:
    """A shared expert is stacked as one or more experts that are always chosen, and its gate as a row of the router.

    `router_has_lora` lets LoRA adapters add to the router. PEFT allows that only for an nn.Linear, as in Gemma.
    """
    name = f"layers.{layer}.moe"
    router_matrices = [builder.weights.matrix(f"{name}.router.weight", spec.experts, builder.hidden_size)]
    router_biases = [builder.weights.vector(f"{name}.router.bias", spec.experts)] if spec.bias else []
    routed = read_routed_experts(spec, builder, name)
    entries = [ExpertSlice(expert, start=0) for expert in routed]
    shared_expert = None
    if spec.shared_intermediate_size:
        shared = read_expert(builder, f"{name}.shared_expert", spec.shared_intermediate_size)
        shared_expert_gate = builder.weights.matrix(f"{name}.shared_expert_gate.weight", 1, builder.hidden_size)
        # Adapters cannot add to a stacked expert, and stacking experts of different formats would dequantize them.
        if builder.lora or not all(map(are_alike, shared, routed[0])):
            shared_expert = build_shared_expert(builder, name, shared, shared_expert_gate)
        else:
            starts = range(0, spec.shared_intermediate_size, round_up(spec.intermediate_size, EXPERT_ALIGNMENT))
            entries += [ExpertSlice(shared, start) for start in starts]
            router_matrices.append(shared_expert_gate)
    experts = stack_experts(spec, builder, name, entries)
    packed_router = builder.pack_as_stored(router_matrices, router_biases)
    lora_target = LoraTarget(f"{name}.router", [spec.experts])
    router_projection = builder.with_lora(packed_router, lora_target) if router_has_lora else packed_router
    return MoE(norm=norm, router=router_projection, experts=experts, shared_expert=shared_expert)


def stack_experts(spec: MoESpec, builder: LayerBuilder, name: str, entries: list[ExpertSlice]) -> Experts:
    """Each entry's matrices are padded with zeros to the alignment that the kernels need."""
    width = round_up(spec.intermediate_size, EXPERT_ALIGNMENT)
    down_rows = round_up(builder.hidden_size, EXPERT_ALIGNMENT)
    gate = concatenate([expert.gate.rows(start, width) for expert, start in entries])
    up = concatenate([expert.up.rows(start, width) for expert, start in entries])
    down = concatenate([expert.down.columns(start, width).rows(0, down_rows) for expert, start in entries])
    gate_up_biases = []
    down_biases = []
    if spec.bias:
        gate_bias, up_bias, down_bias = read_biases(spec, builder, name)
        gate_up_biases = [pad_and_flatten(gate_bias, width), pad_and_flatten(up_bias, width)]
        down_biases = [pad_and_flatten(down_bias, down_rows)]
    scales = None
    if spec.expert_scales:
        scales = builder.on_device(builder.weights.vector(f"{name}.expert_scales", spec.experts))
    return Experts(
        gate_up=builder.pack([gate, up], gate_up_biases, gate_activation=builder.activation),
        down=builder.pack_output(down, down_biases),
        count=spec.experts,
        top_k=spec.top_k,
        shared=len(entries) - spec.experts,
        normalised=spec.renormalise,
        scales=scales,
    )


def pad_and_flatten(by_expert: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(by_expert, (0, width - by_expert.shape[1])).flatten()


def build_shared_expert(builder: LayerBuilder, name: str, expert: ExpertWeights, score: Weight) -> SharedExpert:
    def repeat(row: Tensor) -> Tensor:
        return row.expand(expert.gate.shape[0], *row.shape[1:])

    scores = builder.pack_as_stored([score.map_rows(repeat)])
    down = builder.pack_output(expert.down)
    return SharedExpert(
        gate_up=builder.gate_up(f"{name}.shared_expert", expert.gate, expert.up),
        down=builder.with_lora(down, LoraTarget(f"{name}.shared_expert.down_proj", [builder.hidden_size])),
        score=builder.with_lora(scores, LoraTarget(f"{name}.shared_expert_gate", [1], repeat)),
    )
