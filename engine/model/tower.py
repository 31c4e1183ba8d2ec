"""The vision transformer that all families share. It encodes a tile, a rectangle of an image, as square patches.

A connector turns the patches' outputs into embeddings of image tokens. `specs/tower.py` has the options.

Only attention mixes patches, so a tile's work is cut into stages at each layer's attention. Stage 0 embeds the patches.
Stage n runs layer n - 1 from its attention on. Each stage ends by computing the next layer's queries, keys and values,
and the last stage ends with the connector. A stage can run on any range of patches, once the stage before it has run on
all of them. That lets the scheduler cut a tile into pieces as small as the latency target needs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.specs.tower import COLOURS, TowerSpec
from chairlift.engine.model.tower_connector import Connector, build_connector
from chairlift.engine.model.tower_layers import TowerLayer, build_layer, build_rms_norm, count_weights
from chairlift.engine.model.tower_pass import TowerPass
from chairlift.kernels.interface import Heads, Linear, Norm, Rows
from chairlift.kernels.weight import Weight


@dataclass(frozen=True)
class Tower:
    spec: TowerSpec
    heads: Heads
    patch_embedding: Linear
    patch_norm: Norm | None
    position_embedding: Tensor  # [position rows, hidden size] float32
    layers: list[TowerLayer]
    identity_norm: Norm  # A norm that changes nothing, so that the `add_norm` kernel can be used just to add.
    # Each connector, with the stage at whose end it runs. The main connector is first, and those of DeepStack follow.
    connectors: list[tuple[int, Connector]]
    embedding_size: int  # The decoder's hidden size.

    @property
    def stage_weights(self) -> list[int]:
        """For each stage, the number of weights that a patch is multiplied by."""
        before_attention, after_attention = self.layers[0].weight_counts
        middle_stages = [after_attention + before_attention] * (len(self.layers) - 1)
        counts = [count_weights(self.patch_embedding) + before_attention, *middle_stages, after_attention]
        for stage, connector in self.connectors:
            counts[stage] += connector.weights_per_patch
        return counts

    def input_buffers(self, tower_pass: TowerPass) -> tuple[Rows, Rows]:
        """The caller fills these buffers for stage 0: the patches' normalised pixels, and their position embeddings."""
        pixels = tower_pass.patch_buffer("pixels", self.spec.patch_values)
        return pixels, tower_pass.patch_buffer("residual", self.spec.hidden_size, torch.float32)

    def run_stage(self, stage: int, tower_pass: TowerPass) -> dict[int, Rows]:
        """Runs on the patches of `tower_pass`. Returns the image tokens' embeddings from each connector that ran."""
        kernels = tower_pass.kernels
        pixels, residual = self.input_buffers(tower_pass)
        update = tower_pass.patch_buffer("update", self.spec.hidden_size)  # What is yet to be added to `residual`.
        if stage == 0:
            kernels.project(pixels, self.patch_embedding, update)
            if self.patch_norm:
                kernels.normalise(update, self.patch_norm)
        else:
            self.layers[stage - 1].finish(tower_pass, self.heads, residual, update)
        if stage < len(self.layers):
            self.layers[stage].start(tower_pass, self.heads, residual, update)
        else:
            kernels.add_norm(residual, update, residual, self.identity_norm)
        return {
            index: connector.forward(tower_pass, residual)
            for index, (connector_stage, connector) in enumerate(self.connectors)
            if connector_stage == stage
        }


def build_tower(spec: TowerSpec, builder: LayerBuilder) -> Tower:
    """`builder` has the tower's weights and the decoder's config."""
    connectors = [(spec.layers, build_connector(spec, spec.connector, builder, "connector"))]
    for index, layer in enumerate(spec.deep_stack_layers):
        connectors.append((layer + 1, build_connector(spec, spec.deep_stack_connector, builder, f"deep_stack.{index}")))
    scale = 1.0 if spec.head_norms else None
    tower = Tower(
        spec=spec,
        heads=Heads(
            spec.heads, spec.heads, spec.head_size, scale=scale, sees_whole_images=True, keeps_kv_unquantized=True
        ),
        patch_embedding=build_patch_embedding(spec, builder),
        patch_norm=build_rms_norm(builder, "patch_norm", spec.hidden_size, spec.norm_eps) if spec.patch_norm else None,
        position_embedding=builder.on_device(read_position_table(spec, builder)),
        layers=[build_layer(spec, builder, index) for index in range(spec.layers)],
        identity_norm=Norm.identity(builder.on_device(torch.ones(spec.hidden_size))),
        connectors=connectors,
        embedding_size=builder.hidden_size,
    )
    builder.weights.check_all_used()
    return tower


def build_patch_embedding(spec: TowerSpec, builder: LayerBuilder) -> Linear:
    """The projection's inputs are in the order (colour, y, x), however the checkpoint stores them."""
    name = "patch_embedding.weight"
    outputs = spec.hidden_size
    square = (spec.patch_size, spec.patch_size)
    if spec.colours_last:
        matrix = builder.weights.matrix(name, outputs, spec.patch_values).dequantize()
        convolution = matrix.reshape(outputs, -1, COLOURS).mT
    elif spec.patch_frames:  # Every frame holds the same image, so the frames' weights can be added up.
        convolution = builder.weights.vector(name, outputs, COLOURS, spec.patch_frames, *square).float().sum(2)
    else:
        convolution = builder.weights.vector(name, outputs, COLOURS, *square)
    biases = [builder.weights.vector("patch_embedding.bias", outputs)] if spec.bias else []
    return builder.pack_as_stored([Weight.dense(convolution.flatten(1))], biases)


def read_position_table(spec: TowerSpec, builder: LayerBuilder) -> Tensor:
    """[rows, hidden size]. With a table for each axis, the rows for x come first, and the rows for y follow."""
    if spec.positions == "none":
        return torch.zeros(0, spec.hidden_size)
    leading_dimensions = [2] if spec.positions == "by_axis" else []
    stored = builder.weights.vector(
        "position_embedding.weight", *leading_dimensions, spec.position_rows, spec.hidden_size
    )
    return stored.flatten(0, -2)
