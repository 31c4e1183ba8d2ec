"""The one decoder, for every family, on a CPU or a GPU. It turns embeddings into hidden states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from chairlift.engine.model.context import Allocator, ForwardContext
from chairlift.kernels.interface import Batch, Kernels, Linear, Norm, Rows


class Sublayer(Protocol):
    """A part of a decoder layer, such as its attention or its MLP. `layers/` has a file for each kind."""

    needs_all_tokens: ClassVar[bool]  # False if the sublayer can skip tokens whose logits are not needed, like an MLP.

    def forward(self, context: ForwardContext) -> None:
        """Read the residual stream, and leave the sublayer's output in `context.residual_update`."""


@runtime_checkable
class RecurrentSublayer(Sublayer, Protocol):
    """What a sublayer with a recurrent cache must also offer, for speculative decoding.

    A recurrent state cannot be rewound when a draft is rejected. So a step with drafts leaves the state unchanged, and
    the runner saves the inputs of the state's update. It repeats the update later, for the accepted tokens only.
    """

    @property
    def state_input_widths(self) -> list[int]:
        """The width of each buffer in `state_inputs`."""

    def state_inputs(self, context: ForwardContext) -> list[Rows]:
        """The buffers from which the state is updated. They still hold those inputs when `forward` returns."""

    def advance_state(
        self, kernels: Kernels, inputs: list[Rows], batch: Batch, caches: list[Tensor], allocate: Allocator
    ) -> Rows:
        """Update the state of each sequence in the batch from `inputs`, and return each token's output."""


@dataclass(frozen=True)
class Stage:
    """A sublayer, with the operations that its output goes through before joining the residual stream."""

    sublayer: Sublayer
    all_reduce: Callable[[Rows], None] | None  # Under tensor parallelism, this sums the ranks' partial outputs.
    output_norm: Norm | None


class LayerStart(NamedTuple):
    stage: int  # The index of the layer's first stage.
    residual_scale: float  # The factor that this stage's norm applies to the residual stream.


@dataclass(frozen=True)
class HiddenStates:
    """The decoder's output. The final norm is not applied yet, so that it can be fused with the head's matmul."""

    context: ForwardContext
    final_norm: Norm

    def normalised(self) -> Rows:
        return self.context.add_norm(self.final_norm)


@dataclass(frozen=True)
class LmHead:
    """Computes the logits. It is separate from the decoder, because an embedder uses the hidden states directly."""

    projection: Linear
    logit_cap: float | None  # Gemma's soft cap.

    def forward(self, hidden: HiddenStates, logits: Rows) -> None:
        hidden.context.add_norm_project(hidden.final_norm, self.projection, logits)
        if self.logit_cap:
            hidden.context.kernels.cap(logits, self.logit_cap)


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    embedding: Linear
    stages: list[Stage]  # The sublayers of all layers, in order.
    final_norm: Norm
    layer_starts: list[LayerStart]

    def embed(self, batch: Batch, token_buffers: Allocator) -> Rows:
        """Look up the batch's text and image tokens. `ModelConfig.embedding_scale` is applied later, by `forward`."""
        buffer = token_buffers("embeddings", self.embedding.inputs, self.kernels.dtype)
        embeddings = Rows(buffer[: len(batch.rows)], batch.token_count)
        self.kernels.embed(self.embedding, batch, embeddings)
        if batch.image_rows is not None:
            self.kernels.gather(Rows(batch.image_embeddings[0], batch.token_count), batch.image_rows, embeddings)
        return embeddings

    def forward(
        self, embeddings: Rows, batch: Batch, caches: list[Tensor], token_buffers: Allocator, sample_buffers: Allocator
    ) -> HiddenStates:
        """Run the layers, and return the hidden states of the samples: the tokens whose logits are needed.

        `embeddings` is overwritten. `token_buffers` have a row for each token, and `sample_buffers` for each sample.
        """
        context = ForwardContext(self.kernels, batch, caches, token_buffers, embeddings)
        last_stage_on_all_tokens = [stage for stage in self.stages if stage.sublayer.needs_all_tokens][-1]
        for stage in self.stages:
            stage.sublayer.forward(context)
            if stage.all_reduce:
                stage.all_reduce(context.residual_update)
            if stage.output_norm:
                self.kernels.normalise(context.residual_update, stage.output_norm)
            # Once the caches are written, only the samples are needed. With no prefill, every token is a sample.
            if stage is last_stage_on_all_tokens and batch.has_prompts:
                context.keep_sampled_rows(sample_buffers)
        return HiddenStates(context, self.final_norm)
