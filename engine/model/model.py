"""A loaded model, as the model runner sees it: a decoder, a head, and the caches that the decoder needs."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from chairlift.engine.messages import CacheGroup
from chairlift.engine.model.decoder import Decoder
from chairlift.engine.model.lm_head import LmHead
from chairlift.engine.model.lora import LoraSlots
from chairlift.kernels.interface import CacheBlock, Kernels


class CacheSpec(NamedTuple):
    """What a sublayer states about its own cache. The engine needs to know nothing else about that cache."""

    group: CacheGroup  # Says which blocks a sequence needs. Caches with equal groups share a block table.
    block: CacheBlock
    span_tokens: int | None = None  # How many tokens of one sequence attention can take at once. None if recurrent.


@dataclass(frozen=True)
class Model:
    kernels: Kernels
    decoder: Decoder
    head: LmHead | None  # Under tensor parallelism, only the first rank has a head.
    groups: list[CacheGroup]  # Their `blocks` are not set. The first is full attention, even if no layer uses it.
    caches: list[CacheSpec]
    lora: LoraSlots | None = None

    @property
    def block_bytes(self) -> list[int]:
        """For each cache group, the size of one block across all of the group's layers."""
        return [sum(block.nbytes for block in self._blocks_of(group)) for group in self.groups]

    @property
    def span_tokens(self) -> int:
        """The most tokens of one sequence that every attention layer can take as one piece of work."""
        return min((cache.span_tokens for cache in self.caches if cache.span_tokens), default=1)

    def allocate_caches(self, blocks_by_group: list[int]) -> list[Tensor]:
        """Return a tensor for each entry of `caches`. The layers of a group are allocated together."""
        tensors = {}
        for index, group in enumerate(self.groups):
            if layers := self._blocks_of(group):
                tensors[group] = iter(self.kernels.caches(blocks_by_group[index], layers))
        return [next(tensors[cache.group]) for cache in self.caches]

    def _blocks_of(self, group: CacheGroup) -> list[CacheBlock]:
        return [cache.block for cache in self.caches if cache.group == group]
