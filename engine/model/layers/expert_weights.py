"""Reads the weights of an MoE layer's experts, in whichever way a checkpoint stores them.

A checkpoint has either tensors for each expert, or one gate_up tensor and one down tensor for all experts. In gate_up,
an expert's gate rows come before its up rows ("stacked"), or alternate with them ("interleaved").

The list of row counts that `weights.matrix` takes names the parts that tensor parallelism shards separately.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.specs.moe import MoESpec
from chairlift.kernels.weight import Weight


class ExpertWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


def read_expert(builder: LayerBuilder, name: str, intermediate_size: int) -> ExpertWeights:
    return ExpertWeights(
        gate=builder.weights.matrix(f"{name}.gate_proj.weight", intermediate_size, builder.hidden_size),
        up=builder.weights.matrix(f"{name}.up_proj.weight", intermediate_size, builder.hidden_size),
        down=builder.weights.matrix(f"{name}.down_proj.weight", builder.hidden_size, intermediate_size),
    )


def read_routed_experts(spec: MoESpec, builder: LayerBuilder, name: str) -> list[ExpertWeights]:
    weights = builder.weights
    expert_count = spec.experts
    size = spec.intermediate_size
    hidden_size = builder.hidden_size
    if f"{name}.stacked.gate_up_proj" in weights:
        gate_up = weights.matrix(
            f"{name}.stacked.gate_up_proj", 2 * size * expert_count, hidden_size, [size, size] * expert_count
        )
        gates = [gate_up.rows(2 * index * size, size) for index in range(expert_count)]
        ups = [gate_up.rows((2 * index + 1) * size, size) for index in range(expert_count)]
        down = weights.matrix(f"{name}.stacked.down_proj", expert_count * hidden_size, size)
    elif f"{name}.interleaved.gate_up_proj" in weights:
        gate_up = weights.matrix(
            f"{name}.interleaved.gate_up_proj", 2 * size * expert_count, hidden_size, [2 * size] * expert_count
        )
        gates = split_rows(gate_up.map_rows(lambda rows: rows[0::2]), size)
        ups = split_rows(gate_up.map_rows(lambda rows: rows[1::2]), size)
        down = weights.matrix(f"{name}.interleaved.down_proj", expert_count * hidden_size, size)
    else:
        return [read_expert(builder, f"{name}.experts.{index}", size) for index in range(expert_count)]
    return list(map(ExpertWeights, gates, ups, split_rows(down, hidden_size)))


def split_rows(matrix: Weight, size: int) -> list[Weight]:
    return [matrix.rows(start, size) for start in range(0, matrix.shape[0], size)]


def read_biases(spec: MoESpec, builder: LayerBuilder, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The biases of the gate, up and down projections, each as [experts, outputs]."""
    weights = builder.weights
    expert_count = spec.experts
    size = spec.intermediate_size
    if f"{name}.interleaved.gate_up_proj" in weights:
        gate_up = weights.vector(
            f"{name}.interleaved.gate_up_proj_bias", 2 * size * expert_count, parts=[2 * size] * expert_count
        )
        down = weights.output_bias(f"{name}.interleaved.down_proj_bias", expert_count * builder.hidden_size)
        gate, up = gate_up.view(expert_count, size, 2).unbind(-1)
        return gate, up, down.view(expert_count, -1)
    expert_names = [f"{name}.experts.{index}" for index in range(expert_count)]
    gate = torch.stack([weights.vector(f"{expert}.gate_proj.bias", size) for expert in expert_names])
    up = torch.stack([weights.vector(f"{expert}.up_proj.bias", size) for expert in expert_names])
    down = torch.stack(
        [weights.output_bias(f"{expert}.down_proj.bias", builder.hidden_size) for expert in expert_names]
    )
    return gate, up, down
