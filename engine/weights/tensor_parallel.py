"""Tensor parallelism: each rank loads its shard of the weights, and the outputs are all-reduced.

`model/tensor_parallel.py` computes the sizes of a shard. It is separate so that it can be used without torch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from chairlift.engine.weights.readers import CheckpointReader
from chairlift.engine.weights.source import CheckpointWeights
from chairlift.kernels.interface import Kernels, Rows
from chairlift.kernels.weight import Weight


class Ranks(Protocol):
    """The group of processes that run the model together. Every rank makes the same calls in the same order."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the tensor by its sum over the ranks."""

    def broadcast(self, tensor: Tensor) -> None:
        """Replace the tensor by the first rank's tensor."""

    def minimum(self, number: int) -> int:
        """The smallest number that any rank passes."""


class ShardedWeights(CheckpointWeights):
    """Cuts each stored tensor to the shape that a layer asks for, which is the shape of one shard.

    A projection is column-parallel if the layer asks for fewer outputs, and row-parallel if it asks for fewer inputs.
    """

    def __init__(self, reader: CheckpointReader, on_progress: Callable[[str], None], ranks: Ranks) -> None:
        super().__init__(reader, on_progress)
        self._ranks = ranks

    def output_bias(self, name: str, size: int) -> Tensor:
        """The ranks' outputs are summed, so only the first rank adds the bias."""
        bias = super().output_bias(name, size)
        return bias if self._ranks.rank == 0 else torch.zeros_like(bias)

    def _shard_matrix(self, matrix: Weight, parts: Sequence[int], inputs: int) -> Weight:
        matrix = matrix.map_rows(functools.partial(self._shard_rows, parts=parts))
        shards = self._count_shards(matrix.shape[-1], inputs)
        if shards == 1:
            return matrix
        return matrix.columns(self._own_shard_index(shards) * inputs, inputs)

    def _shard_rows(self, tensor: Tensor, parts: Sequence[int]) -> Tensor:
        """Shards each part of a fused tensor, such as QKV, separately. `parts` has each part's rows in one shard."""
        shards = self._count_shards(len(tensor), sum(parts))
        if shards == 1:
            return tensor
        stored_parts = torch.split(tensor, [shards * length for length in parts])
        return torch.cat([part.chunk(shards)[self._own_shard_index(shards)] for part in stored_parts])

    def _count_shards(self, stored_length: int, shard_length: int) -> int:
        """A length that cannot be divided among the ranks is left whole, so that `_check_shape` refuses it."""
        shards, remainder = divmod(stored_length, shard_length)
        if shards == 0 or remainder or self._ranks.size % shards:
            return 1
        return shards

    def _own_shard_index(self, shards: int) -> int:
        """There may be fewer shards than ranks, as with few KV heads. Neighbouring ranks then share a shard."""
        return self._ranks.rank * shards // self._ranks.size


def record_all_reduce(kernels: Kernels, ranks: Ranks, output: Rows) -> None:
    """The forward pass is recorded once, then replayed. Add an all-reduce of a sublayer's output to the recording."""
    data = output.data
    # All-reduce needs a contiguous tensor, so this view includes any padding at the end of each row.
    padded_width = data.stride(0)
    padded = data.as_strided((len(data), padded_width), (padded_width, 1))

    def all_reduce() -> None:
        # A CUDA graph has fixed shapes, so only a CPU can leave out the rows that are not in use.
        ranks.all_reduce(padded[: int(output.live)] if data.is_cpu else padded)

    kernels.call(all_reduce)
