"""A connector turns the hidden states of a tile's patches into the embeddings of its image tokens.

A tile is a rectangle of an image that the vision tower encodes on its own. An image token is a square of patches.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.specs.tower import Average, ConnectorStep, Gelu, Merge, Normalise, Project, TowerSpec
from chairlift.engine.model.tower_layers import AnyNorm, build_norm, count_weights
from chairlift.engine.model.tower_pass import TowerPass
from chairlift.kernels.interface import LayerNorm, Linear, Norm, Rows
from chairlift.kernels.weight import Weight

Operation = Callable[[TowerPass, Rows], Rows]  # An operation may overwrite its input.


@dataclass(frozen=True)
class Connector:
    operations: list[Operation]
    weights_per_patch: int  # The connector's multiply-adds, divided among a token's patches.

    def forward(self, tower_pass: TowerPass, hidden_states: Rows) -> Rows:
        """`hidden_states` is left unchanged."""
        rows = tower_pass.patch_buffer("update", hidden_states.data.shape[1])
        tower_pass.kernels.gather(hidden_states, tower_pass.patch_indices, rows)  # This also converts from float32.
        for operation in self.operations:
            rows = operation(tower_pass, rows)
        return rows


def build_connector(spec: TowerSpec, steps: Sequence[ConnectorStep], builder: LayerBuilder, name: str) -> Connector:
    operations: list[Operation] = []
    width = spec.hidden_size
    weight_count = 0
    for step in steps:
        match step:
            case Normalise():
                norm = build_norm(spec, builder, f"{name}.norm", width, step.epsilon or builder.config.rms_norm_eps)
                operations.append(functools.partial(normalise, norm))
            case Merge():
                operations.append(merge_patches)
                width *= spec.patches_per_token
            case Average():
                operations += build_average(spec, step, builder, name)
            case Gelu():
                operations.append(gelu)
            case Project():
                linear = build_projection(spec, step, builder, f"{name}.{step.name}", width)
                operations.append(functools.partial(project, linear))
                width = linear.outputs
                weight_count += count_weights(linear)
    return Connector(operations, weight_count // spec.patches_per_token)


def build_projection(spec: TowerSpec, step: Project, builder: LayerBuilder, name: str, inputs: int) -> Linear:
    outputs = step.outputs or builder.hidden_size
    matrix = builder.weights.matrix(f"{name}.weight", outputs, inputs)
    if step.inputs_by_channel:
        matrix = Weight.dense(matrix.dequantize().reshape(outputs, -1, spec.patches_per_token).mT.flatten(1))
    return builder.pack_output(matrix, [builder.weights.vector(f"{name}.bias", outputs)] if step.bias else [])


def build_average(spec: TowerSpec, step: Average, builder: LayerBuilder, name: str) -> list[Operation]:
    """The model computes norm((average * sqrt(width) - mean) * scale), in which the product may overflow float16.

    So we leave out the factor sqrt(width). The norm cancels that, once its epsilon is divided by the factor's square.
    """
    width = spec.hidden_size
    operations: list[Operation] = [average_patches]
    if step.standardise:  # A projection with a diagonal matrix does this step, which has no kernel of its own.
        mean, scale = (builder.weights.vector(f"{name}.{part}", width).float() for part in ("mean", "scale"))
        linear = builder.pack_as_stored([Weight.dense(scale.diag())], [-mean * scale / width**0.5])
        operations.append(functools.partial(project, linear))
    # The decoder multiplies all embeddings by `embedding_scale`, which is meant only for text. This weight undoes that.
    weight = builder.on_device(torch.full((width,), 1 / builder.config.embedding_scale))
    return [*operations, functools.partial(normalise, Norm(weight, spec.norm_eps / width))]


def normalise(norm: AnyNorm, tower_pass: TowerPass, rows: Rows) -> Rows:
    if isinstance(norm, LayerNorm):
        zeros = tower_pass.buffer_like(rows, "zeros", len(norm.weight))  # The kernel always adds, so it adds zeros.
        tower_pass.kernels.add_layer_norm(rows, zeros, norm)
    else:
        tower_pass.kernels.normalise(rows, norm)
    return rows


def merge_patches(tower_pass: TowerPass, rows: Rows) -> Rows:
    width = rows.data.shape[1]
    merged = tower_pass.token_buffer("merged", len(tower_pass.token_patches) * width)
    for patch_rows, columns in zip(tower_pass.token_patches, torch.split(merged.data, width, dim=1), strict=True):
        tower_pass.kernels.gather(rows, patch_rows, replace(merged, data=columns))
    return merged


def average_patches(tower_pass: TowerPass, rows: Rows) -> Rows:
    averages = tower_pass.token_buffer("averages", rows.data.shape[1])
    tower_pass.kernels.average(rows, tower_pass.token_ranges, averages)
    return averages


def gelu(tower_pass: TowerPass, rows: Rows) -> Rows:
    tower_pass.kernels.gelu(rows)
    return rows


def project(linear: Linear, tower_pass: TowerPass, rows: Rows) -> Rows:
    out = tower_pass.buffer_like(rows, f"projected by {id(linear)}", linear.outputs)
    tower_pass.kernels.project(rows, linear, out)
    return out
