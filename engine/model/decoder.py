"""The decoder, written once against the kernel interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from chairlift.engine.model.context import Allocator, Block, ForwardContext, Mlp, MoE
from chairlift.kernels.interface import Batch, Kernels, Linear, Norm, Rows


class Stage(NamedTuple):
    block: Block
    update_norm: Norm | None


@dataclass(frozen=True)
class HiddenStates:
    context: ForwardContext
    final_norm: Norm

    def project(self, linear: Linear, out: Rows) -> None:
        self.context.read(self.final_norm, linear, out)


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    embedding: Linear
    stages: list[Stage]
    final_norm: Norm
    sum_ranks: Callable[[Block, Rows], None] = lambda block, update: None

    def forward(
        self, batch: Batch, caches: list[Tensor], token_buffers: Allocator, sample_buffers: Allocator
    ) -> HiddenStates:
        """Run the batch's tokens, and give the hidden states of those that sample."""
        x = ForwardContext(self.kernels, batch, caches, token_buffers, self.embedding.inputs)
        last_for_all = [block for block, _ in self.stages if not isinstance(block, Mlp | MoE)][-1]
        self.kernels.embed(self.embedding, batch, x.update)
        for block, update_norm in self.stages:
            block.run(x)
            self.sum_ranks(block, x.update)
            if update_norm:
                self.kernels.normalise(x.update, update_norm)
            if block is last_for_all and batch.has_prompts:
                x.keep_samples(sample_buffers)
        return HiddenStates(x, self.final_norm)
