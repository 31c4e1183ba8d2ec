"""The decoder, written once against the kernel interface. `blocks` has its parts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from chairlift.engine.messages import CacheGroup
from chairlift.engine.model.layers import Allocator, Attention, Block, ForwardContext, Mlp, MoE
from chairlift.kernels.interface import Batch, DeltaRule, Heads, Kernels, Linear, Norm, Rows


class Stage(NamedTuple):
    block: Block
    update_norm: Norm | None


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    embedding: Linear
    stages: list[Stage]
    final_norm: Norm
    head: Linear | None  # None on a rank that does not sample.
    logit_cap: float | None
    groups: list[CacheGroup]  # The kinds of cache, without their sizes. The first is full attention, used or not.
    caches: list[tuple[int, Heads | DeltaRule]]  # Each one's group and shape.
    sum_ranks: Callable[[Block, Rows], None] = lambda block, update: None

    def forward(self, batch: Batch, caches: list[Tensor], every: Allocator, sampled: Allocator, logits: Rows) -> None:
        """Run the batch's tokens, and give the logits of those that sample."""
        x = ForwardContext(self.kernels, batch, caches, every, self.embedding.inputs)
        last_for_all = [block for block, _ in self.stages if not isinstance(block, Mlp | MoE)][-1]
        self.kernels.embed(self.embedding, batch, x.update)
        for block, update_norm in self.stages:
            block.run(x)
            self.sum_ranks(block, x.update)
            if update_norm:
                self.kernels.normalise(x.update, update_norm)
            if block is last_for_all and batch.has_prompts:  # The other tokens have left all that they will.
                x.keep_samples(sampled)
        if self.head:
            x.read(self.final_norm, self.head, logits)
            if self.logit_cap:
                self.kernels.cap(logits, self.logit_cap)

    def allocate_caches(self, blocks: list[int]) -> list[Tensor]:
        by_group = {}
        for group in {group for group, _ in self.caches}:
            shapes = [shape for own, shape in self.caches if own == group]
            by_group[group] = iter(self.kernels.caches(blocks[group], shapes))
        return [next(by_group[group]) for group, _ in self.caches]

    @property
    def span_tokens(self) -> int:
        heads = [block.heads for block, _ in self.stages if isinstance(block, Attention)]
        return min(map(self.kernels.span_tokens, heads), default=1)
