"""A loaded model, as the model runner sees it: a decoder, a head, and the caches that the decoder needs."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from chairlift.engine.messages import CacheGroup
from chairlift.engine.model.decoder import Decoder, LmHead
from chairlift.engine.model.lora import LoraSlots
from chairlift.kernels.interface import CacheBlock, Kernels


class CacheSpec(NamedTuple):
    """A sublayer's description of its own cache, from which the engine sizes, allocates and schedules the cache."""

    group: CacheGroup  # Says which blocks a sequence needs. Caches with equal groups share a block table.
    block: CacheBlock  # The shape and dtype of this sublayer's memory in one block.
    span_tokens: int | None = None  # The most query tokens in one attention work item. None for a recurrent cache.


@dataclass(frozen=True)
class Model:
    kernels: Kernels
    decoder: Decoder
    head: LmHead | None  # Under tensor parallelism, only the first rank has a head.
    groups: list[CacheGroup]  # Not sized yet: each has 0 `blocks`. Group 0 is full attention, even if unused.
    caches: list[CacheSpec]
    lora: LoraSlots | None = None

    @property
    def block_bytes(self) -> list[int]:
        """For each cache group, the size of one block across all of the group's layers."""
        return [sum(block.nbytes for block in self._blocks_of(group)) for group in self.groups]

    @property
    def span_tokens(self) -> int:
        """The most consecutive query tokens of one sequence that every attention layer can handle as one unit."""
        return min((cache.span_tokens for cache in self.caches if cache.span_tokens), default=1)

    def allocate_caches(self, blocks_by_group: list[int]) -> list[Tensor]:
        """Return a tensor for each entry of `caches`. The layers of a group are allocated together."""
        tensors_by_group = {}
        for index, group in enumerate(self.groups):
            if layer_blocks := self._blocks_of(group):
                tensors_by_group[group] = iter(self.kernels.caches(blocks_by_group[index], layer_blocks))
        return [next(tensors_by_group[cache.group]) for cache in self.caches]

    def _blocks_of(self, group: CacheGroup) -> list[CacheBlock]:
        return [cache.block for cache in self.caches if cache.group == group]
