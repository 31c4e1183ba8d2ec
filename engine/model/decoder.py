"""The decoder, written once against the kernel interface."""

from dataclasses import dataclass

import torch
from torch import Tensor

from chairlift.kernels.interface import Batch, Heads, Kernels, Linear, Norm, Rotation, Rows


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    heads: Heads
    rotation: Rotation
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Activations:
    """The buffers between operations, for one set of rows."""

    zero: Rows  # [rows, hidden] float32, never written
    before_attention: Rows  # [rows, hidden] float32: the residual stream
    before_mlp: Rows  # [rows, hidden] float32: the same, half a layer later
    update: Rows  # [rows, hidden]: what is next added to the stream
    qkv: Rows  # [rows, (heads + 2 * KV heads) * head size]
    attended: Rows  # [rows, heads * head size]
    inner: Rows  # [rows, intermediate]

    def first(self, rows: int) -> "Activations":
        return Activations(*(Rows(buffer.data[:rows], buffer.live) for buffer in vars(self).values()))


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    embedding: Linear
    layers: list[Layer]
    final_norm: Norm
    head: Linear

    def allocate(self, rows: int, live: Tensor) -> Activations:
        layer, hidden, dtype = self.layers[0], self.embedding.inputs, self.kernels.dtype
        shapes = [(hidden, torch.float32)] * 3
        shapes += [(width, dtype) for width in (hidden, layer.qkv.outputs, layer.output.inputs, layer.down.inputs)]
        return Activations(*(Rows(self.kernels.matrix(rows, *shape), live) for shape in shapes))

    def forward(
        self, batch: Batch, caches: list[Tensor], every: Activations, sampled: Activations, logits: Rows
    ) -> None:
        """Run the batch's tokens, which have a row each in `every`, and give the logits of those that sample."""
        kernels, x = self.kernels, every
        plans = {heads: kernels.plan_attention(heads, batch) for heads in dict.fromkeys(self.heads)}
        kernels.embed(self.embedding, batch, x.update)
        stream = x.zero
        for layer, cache in zip(self.layers, caches, strict=True):
            kernels.add_norm_project(stream, x.update, x.before_attention, layer.attention_norm, layer.qkv, x.qkv)
            kernels.rotate_and_store(x.qkv, layer.heads, layer.rotation, batch, cache)
            kernels.attend(x.qkv, layer.heads, batch, plans[layer.heads], cache, x.attended)
            if layer is self.layers[-1] and batch.has_prompts:
                # The other tokens have left their keys and values, and nothing else of them is needed.
                kernels.gather(x.attended, batch.sample_at, sampled.attended)
                kernels.gather(x.before_attention, batch.sample_at, sampled.before_attention)
                x = sampled
            kernels.project(x.attended, layer.output, x.update)
            kernels.add_norm_project(x.before_attention, x.update, x.before_mlp, layer.mlp_norm, layer.gate_up, x.inner)
            kernels.project(x.inner, layer.down, x.update)
            stream = x.before_mlp
        kernels.add_norm_project(stream, x.update, x.before_attention, self.final_norm, self.head, logits)

    @property
    def heads(self) -> list[Heads]:
        return [layer.heads for layer in self.layers]
