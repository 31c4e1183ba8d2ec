"""Tensor parallelism, applied from outside the decoder: to what it loads, between its blocks, and after sampling."""

import functools
import itertools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from chairlift.engine.model.context import Block, LayerInput
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.readers.safetensors import Weights
from chairlift.kernels.formats import Weight
from chairlift.kernels.interface import Kernels, Rows


class Ranks(Protocol):
    """The group of executors. Every rank makes the same calls in the same order."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> None: ...

    def broadcast(self, tensor: Tensor) -> None: ...

    def minimum(self, number: int) -> int: ...


class ShardedWeights(Weights):
    """The decoder asks for tensors in the shapes of its own share. Where the stored one is larger, it gets its cut."""

    def __init__(self, checkpoint: Checkpoint, ranks: Ranks) -> None:
        super().__init__(checkpoint)
        self._ranks = ranks

    def size(self, most_bytes: int) -> int:
        return super().size(most_bytes) // self._ranks.size

    def vector(self, name: str, *shape: int, parts: Sequence[int] = ()) -> Tensor:
        tensor = self._checked(name, self._own_rows(self._read(name), parts or shape[:1]), shape)
        added_once = name.endswith(("o_proj.bias", "down_proj.bias"))
        return torch.zeros_like(tensor) if added_once and self._ranks.rank else tensor

    def matrix(self, name: str, rows: int, inputs: int, parts: Sequence[int] = ()) -> Weight:
        matrix = self._read_matrix(name).map_rows(functools.partial(self._own_rows, parts=parts or [rows]))
        if (cuts := self._cuts(matrix.shape[-1], inputs)) > 1:
            matrix = matrix.columns(self._ranks.rank * cuts // self._ranks.size * inputs, inputs)
        return self._checked(name, matrix, (rows, inputs))

    def _own_rows(self, tensor: Tensor, parts: Sequence[int]) -> Tensor:
        if (cuts := self._cuts(len(tensor), sum(parts))) == 1:
            return tensor
        own, starts = self._ranks.rank * cuts // self._ranks.size, itertools.accumulate(parts, initial=0)
        return torch.cat(
            [tensor[cuts * start + own * part :][:part] for start, part in zip(starts, parts, strict=False)]
        )

    def _cuts(self, stored: int, wanted: int) -> int:
        return stored // wanted if stored and stored % wanted == 0 and self._ranks.size % (stored // wanted) == 0 else 1


def sum_ranks(kernels: Kernels, ranks: Ranks, block: Block, update: Rows) -> None:
    """Each rank's block gives a part of the update."""
    data = update.data
    whole_rows = data.as_strided((len(data), data.stride(0)), (data.stride(0), 1))
    if not isinstance(block, LayerInput):  # That one is small, and every rank has all of it.
        kernels.call(lambda: ranks.all_reduce(whole_rows[: int(update.live)] if data.is_cpu else whole_rows))
