"""A draft head: a few layers that guess a model's next tokens from the model's own hidden states.

At position p, a head reads the embedding of token p and the state of position p - 1, and guesses token p + 1. A state
is a vector that is made from the model's hidden states. The model has not computed the position of a drafted token, so
there the head's own output serves as the state.

An MTP head and an EAGLE-3 head have one layer. Its key and value at position p depend only on the tokens up to p, so
they are kept in the model's own cache blocks, like those of one more layer. Position 0 has no state before it, and is
never attended to. Gemma 4's assistant has no cache of its own: it attends to the model's keys and values.

A tap is a place where a head reads the model's residual stream. A stage is one sublayer, such as an attention or MLP.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from chairlift.engine.model.context import Allocator, ForwardContext
from chairlift.engine.model.decoder import Decoder
from chairlift.engine.model.layers.attention import Attention
from chairlift.engine.model.specs.draft_head import DraftHeadSpec
from chairlift.kernels.interface import Batch, Linear, Norm, Rows

JOINED_INPUTS = "draft head's joined inputs"  # The buffer that has each token's embedding and state, side by side.


@dataclass(frozen=True)
class EagleAttention(Attention):
    """EAGLE-3's attention reads the embedding and the state side by side. Only the state joins the residual stream."""

    def project_qkv(self, context: ForwardContext) -> Rows:
        context.add_norm(self.norm)
        qkv = context.buffer("projected", self.qkv.outputs)
        context.project(context.buffer(JOINED_INPUTS, self.qkv.inputs), self.qkv, qkv)
        return qkv


class Tap(NamedTuple):
    """A place where a head reads the model's residual stream."""

    stage: int  # The stream is read before the stage that has this index in the model's decoder.
    norm: Norm


class VocabularyPrefix(NamedTuple):
    """An LM head for only the first tokens of the vocabulary, which tokenizers give to the most frequent text."""

    parts: list[Linear]  # These score consecutive ranges of tokens, from token 0 on.
    step_share: float  # The cost of scoring these tokens, as a fraction of a decode step of the model, by weights read.

    @property
    def size(self) -> int:
        return sum(part.outputs for part in self.parts)


@dataclass(frozen=True)
class DraftHead:
    spec: DraftHeadSpec
    decoder: Decoder  # The head uses the model's embedding, unless the head's files hold another.
    taps: list[Tap]
    embedding_norm: Norm
    state_norm: Norm
    lm_heads: list[VocabularyPrefix]  # In order of size. The last one scores every token that the head knows.
    # An index into the model's caches: that of the state of each block's last position. None for an assistant.
    block_end_cache: int | None
    input_projection: Linear | None = None  # From the joined inputs to the residual stream. EAGLE-3 has none.
    output_projection: Linear | None = None  # From an assistant's output to a state.
    tap_norm: Norm | None = None
    tap_projection: Linear | None = None  # From EAGLE-3's joined taps to a state.
    token_ids: Tensor | None = None  # If the LM head has a vocabulary of its own: the model's id for each output.

    @property
    def state_width(self) -> int:
        return len(self.state_norm.weight)

    @property
    def first_attention(self) -> Attention:
        attention = self.decoder.stages[0].sublayer
        assert isinstance(attention, Attention)
        return attention

    def states_from_taps(self, context: ForwardContext, joined_taps: Rows) -> Rows:
        if self.tap_projection is None:
            return joined_taps
        if self.tap_norm:
            context.kernels.normalise(joined_taps, self.tap_norm)
        states = context.buffer("draft head's states", self.state_width)
        context.project(joined_taps, self.tap_projection, states)
        return states

    def store_keys(self, context: ForwardContext, batch: Batch, previous_states: Rows) -> None:
        """Write the head's keys and values for the tokens of one of the model's steps. No attention or MLP is run."""
        attention = self.first_attention
        layer_input = self._layer_input(context, batch, previous_states)
        if self.input_projection:
            context.kernels.normalise(layer_input, attention.norm)
        else:
            layer_input = context.buffer(JOINED_INPUTS, attention.qkv.inputs)
        qkv = context.buffer("projected", attention.qkv.outputs)
        context.project(layer_input, attention.qkv, qkv)
        cache = context.caches[attention.cache_index.cache]
        context.kernels.rotate_and_store(qkv, attention.heads, attention.rotation, batch, cache)

    def forward(
        self,
        batch: Batch,
        attention_batch: Batch,
        previous_states: Rows,
        caches: list[Tensor],
        allocate: Allocator,
        out: Rows,
    ) -> Rows:
        """Run one position of each sequence. Writes the LM head's input to `out`, and returns the position's states.

        `batch` has the positions of the tokens to embed, and `attention_batch` has the positions for attention.
        """
        context = ForwardContext(self.decoder.kernels, batch, caches, allocate, previous_states)
        layer_input = self._layer_input(context, batch, previous_states)
        last_layer = self.decoder.forward(layer_input, attention_batch, caches, allocate, allocate)
        context.copy(last_layer.normalised(), out)
        if self.output_projection:
            states = context.buffer("draft head's states", self.state_width)
            context.project(out, self.output_projection, states)
            return states
        takes_state_before_norm = self.spec.kind == "eagle3" and not self.spec.norm_output
        return last_layer.context.residual if takes_state_before_norm else out

    def _layer_input(self, context: ForwardContext, batch: Batch, previous_states: Rows) -> Rows:
        """Fill the buffer `JOINED_INPUTS`, and return the start of the head's residual stream."""
        kernels = context.kernels
        width = self.state_width
        if self.spec.kind == "eagle3":  # EAGLE-3 is trained on text alone, and may differ in width from an image.
            batch = replace(batch, image_rows=None)
        embeddings = self.decoder.embed(batch, lambda name, *shape: context.allocate(f"draft head's {name}", *shape))
        kernels.normalise(embeddings, self.embedding_norm)
        normed_states = context.buffer("draft head's normed states", width)
        kernels.normalise(previous_states, self.state_norm, out=normed_states)
        joined = context.buffer(JOINED_INPUTS, 2 * width)
        context.copy(embeddings, Rows(joined.data[:, :width], joined.live))
        context.copy(normed_states, joined.last(width))
        if self.input_projection is None:
            return normed_states if self.spec.norm_before_residual else previous_states
        projected = context.buffer("draft head's input", self.input_projection.outputs)
        context.project(joined, self.input_projection, projected)
        return projected
