"""The builder that the code in `layers/` uses to read weights, pack them for the kernels, and register caches."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from chairlift.engine.messages import CacheGroup
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.model.lora import LoraSlots, LoraTarget
from chairlift.engine.model.model import CacheSpec
from chairlift.engine.model.projections import AnyLinear, SplitLinear, UnfusedGate
from chairlift.engine.model.rope import rope_table
from chairlift.engine.model.specs.attention import Rope
from chairlift.kernels.interface import CLAMPED_SWIGLU, GELU, SILU, Kernels, Linear, Norm, Rows
from chairlift.kernels.weight import Weight, are_alike, common_format
from chairlift.kernels.weight_format import WeightFormat

ACTIVATIONS = {"silu": SILU, "gelu": GELU, "clamped_swiglu": CLAMPED_SWIGLU}


class WeightSource(Protocol):
    """A checkpoint's tensors, under Chairlift's names. A missing tensor or an unexpected shape is an error.

    Under tensor parallelism, the caller gives the shape of one rank's shard, and gets that shard. If a tensor fuses
    several groups of rows, such as queries and keys, `parts` gives their lengths, and each is sharded separately.
    """

    def __contains__(self, name: str) -> bool: ...

    def matrix(self, name: str, rows: int, inputs: int, parts: Sequence[int] = ()) -> Weight:
        """Read a matrix in its stored format. Leading dimensions, such as that of experts, count as rows."""

    def vector(self, name: str, *shape: int, parts: Sequence[int] = ()) -> Tensor:
        """Read a tensor of any shape that takes no part in a matrix product, such as a bias or a norm's weight."""

    def output_bias(self, name: str, size: int) -> Tensor:
        """Read the bias of a projection that is all-reduced. All ranks but one get zeros, so that it is added once."""

    def skip(self, module: str) -> None:
        """Allow the checkpoint to have tensors under this name that are not read."""

    def check_all_used(self) -> None:
        """Refuse a checkpoint with tensors that were neither read nor skipped."""


class CacheIndex(NamedTuple):
    cache: int  # An index into `Model.caches`.
    group: int  # An index into `Model.groups`. A cache group is the layers that share a block table.


class LayerBuilder:
    # The loader sets the next three attributes before it builds any layer.
    embedding: Linear  # The token embedding.
    all_reduce: Callable[[Rows], None] | None  # None without tensor parallelism.
    lora: LoraSlots | None = None  # None unless adapters may be served.

    def __init__(
        self,
        config: ModelConfig,
        max_model_len: int,
        weights: WeightSource,
        kernels: Kernels,
        dense_formats: DenseFormats,
    ) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels
        self.hidden_size = config.hidden_size
        self.activation = ACTIVATIONS[config.activation]
        self.groups = [CacheGroup("full")]
        self.caches: list[CacheSpec] = []
        self.cache_by_layer: dict[int, CacheIndex] = {}
        self.rope_tables: dict[tuple[Rope, int], Tensor] = {}  # By the RoPE and the head size.
        self._max_model_len = max_model_len
        self._dense_formats = dense_formats

    def fuse(self, matrices: Sequence[Weight], biases: Sequence[Tensor] = ()) -> Linear | SplitLinear:
        """Join matrices that read the same input into one projection. Unlike `pack`, this keeps each one's format."""
        format_changes = [i for i in range(1, len(matrices)) if not are_alike(matrices[i - 1], matrices[i])]
        bounds = itertools.pairwise([0, *format_changes, len(matrices)])
        parts = [self.pack(matrices[start:stop], biases[start:stop]) for start, stop in bounds]
        return SplitLinear(parts, parts[0].inputs, sum(part.outputs for part in parts)) if format_changes else parts[0]

    def gate_up(self, name: str, gate: Weight, up: Weight, biases: Sequence[Tensor] = ()) -> AnyLinear:
        """The first half of the MLP called `name`: activation(gate(x)) * up(x), in one kernel where possible."""
        if are_alike(gate, up) and not self.lora:
            return self.pack([gate, up], biases, gate_activation=self.activation)
        outputs = gate.shape[0]
        return UnfusedGate(
            gate=self.with_lora(self.pack([gate], biases[:1]), LoraTarget(f"{name}.gate_proj", [outputs])),
            up=self.with_lora(self.pack([up], biases[1:]), LoraTarget(f"{name}.up_proj", [outputs])),
            activation=self.activation,
            inputs=self.hidden_size,
            outputs=outputs,
        )

    def pack(self, matrices: Sequence[Weight], biases: Sequence[Tensor] = (), gate_activation: int = 0) -> Linear:
        """Join matrices that read the same input, in one format. Pass `gate_activation` if they are [gate, up]."""
        return self._pack(matrices, biases, gate_activation, self._dense_formats.inputs)

    def pack_output(self, matrix: Weight, biases: Sequence[Tensor] = ()) -> Linear:
        """Pack a projection whose result is added to the residual stream."""
        return self._pack([matrix], biases, gate_activation=0, dense_format=self._dense_formats.outputs)

    def pack_vocabulary(self, matrix: Weight) -> Linear:
        """Pack the token embedding or the LM head."""
        return self._pack([matrix], [], gate_activation=0, dense_format=self._dense_formats.vocabulary)

    def pack_as_stored(self, matrices: Sequence[Weight], biases: Sequence[Tensor] = ()) -> Linear:
        """Pack small matrices that are sensitive to rounding, such as a router. --dtype and --quantize skip them."""
        return self.kernels.pack(matrices, biases)

    def output_projection(self, name: str, inputs: int, bias: bool = False) -> Linear:
        """A sublayer's last projection, back to the hidden size. Tensor parallelism shards its inputs."""
        matrix = self.weights.matrix(f"{name}.weight", self.hidden_size, inputs)
        biases = [self.weights.output_bias(f"{name}.bias", self.hidden_size)] if bias else []
        return self.pack_output(matrix, biases)

    def with_lora(self, linear: Linear | SplitLinear, *targets: LoraTarget) -> AnyLinear:
        """Let LoRA adapters add to the projection. `targets` are the modules that are fused in it, in order."""
        return self.lora.adapt(linear, targets) if self.lora else linear

    def output_projection_with_lora(self, name: str, inputs: int, bias: bool = False) -> AnyLinear:
        return self.with_lora(self.output_projection(name, inputs, bias), LoraTarget(name, [self.hidden_size]))

    def norm(self, name: str, width: int | None = None) -> Norm:
        """Read an RMS norm. Its width is the hidden size by default."""
        weight = self.on_device(self.weights.vector(f"{name}.weight", width or self.hidden_size))
        return Norm(weight.add_(self.config.norm_offset), self.config.rms_norm_eps)

    def on_device(self, tensor: Tensor) -> Tensor:
        """A float32 copy, which does not keep the checkpoint's file mapped."""
        return tensor.to(self.kernels.device.where, torch.float32, copy=True)

    def rope_table(self, rope: Rope, head_size: int) -> Tensor:
        """Layers with the same RoPE and head size share one table."""
        key = (rope, head_size)
        if key not in self.rope_tables:
            self.rope_tables[key] = rope_table(rope, head_size, self._max_model_len).to(self.kernels.device.where)
        return self.rope_tables[key]

    def add_cache(self, layer: int, cache: CacheSpec) -> CacheIndex:
        if cache.group not in self.groups:
            self.groups.append(cache.group)
        index = CacheIndex(cache=len(self.caches), group=self.groups.index(cache.group))
        self.caches.append(cache)
        self.cache_by_layer[layer] = index
        return index

    def _pack(
        self,
        matrices: Sequence[Weight],
        biases: Sequence[Tensor],
        gate_activation: int,
        dense_format: WeightFormat | None,
    ) -> Linear:
        """Matrices that share a quantized format keep that format. Any others are converted to `dense_format`."""
        stays_quantized = common_format(matrices).group > 0  # Only quantized formats have a group size.
        return self.kernels.pack(matrices, biases, gate_activation, to=None if stays_quantized else dense_format)
