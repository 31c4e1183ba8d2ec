"""A draft head: a few layers that guess a model's next tokens from the model's own hidden states."""

from typing import Literal

from msgspec import Struct

from chairlift.engine.model.specs.sublayer import Size

# "mtp" is Qwen3.5's multi-token prediction layer, and "assistant" is Gemma 4's assistant model.
HeadKind = Literal["mtp", "assistant", "eagle3"]


class DraftHeadSpec(Struct, frozen=True):
    """What a head has beside its layers, which its `ModelConfig` describes. All fields but `kind` are for EAGLE-3."""

    kind: HeadKind
    tapped_layers: tuple[int, ...] = ()  # The head reads the inputs of these layers, and not the model's last output.
    draft_vocab_size: Size | None = None  # The number of tokens that the head's own LM head scores.
    norm_before_fc: bool = False  # The joined inputs of the tapped layers go through a norm.
    norm_before_residual: bool = False  # The residual stream starts from the normalised hidden state.
    norm_output: bool = False  # A drafted token's hidden state is taken after the final norm.
