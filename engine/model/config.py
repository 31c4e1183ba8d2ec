"""The description of a model: all that the decoder, which every model family shares, needs to know about it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.deep_stack import DeepStackSpec
from chairlift.engine.model.specs.delta_net import DeltaNetSpec
from chairlift.engine.model.specs.draft_head import DraftHeadSpec
from chairlift.engine.model.specs.encoder import EncoderAttentionSpec, EncoderMlpSpec, EncoderSpec
from chairlift.engine.model.specs.mlp import MlpSpec
from chairlift.engine.model.specs.mlp_and_moe import MlpAndMoESpec
from chairlift.engine.model.specs.moe import MoESpec
from chairlift.engine.model.specs.per_layer_embedding import PerLayerEmbeddingSpec
from chairlift.engine.model.specs.sublayer import Positive, Size

AnySublayerSpec = (
    AttentionSpec
    | DeltaNetSpec
    | MlpSpec
    | MoESpec
    | MlpAndMoESpec
    | PerLayerEmbeddingSpec
    | DeepStackSpec
    | EncoderAttentionSpec
    | EncoderMlpSpec
)


class Layer(Struct, frozen=True):
    """A decoder layer. Its sublayers run in this order, and each adds its output to the residual stream."""

    mixer: AnySublayerSpec  # The sublayer that mixes tokens: attention, or a recurrent layer.
    feed_forward: AnySublayerSpec
    extras: tuple[AnySublayerSpec, ...] = ()  # Further sublayers, which read the residual stream without a norm.

    @property
    def sublayers(self) -> tuple[AnySublayerSpec, ...]:
        return self.mixer, self.feed_forward, *self.extras


class ModelConfig(Struct, frozen=True, kw_only=True):
    family: str  # A key of `families.FAMILIES`.
    vocab_size: Size
    hidden_size: Size
    context: Size  # The longest sequence that the model supports.
    layers: Annotated[tuple[Layer, ...], Meta(min_length=1)]
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    dtype: str | None = None  # The weights' dtype according to config.json.
    activation: Literal["silu", "gelu", "clamped_swiglu"] = "silu"  # The activation of the MLPs and the experts.
    norm_offset: float = 0.0  # Added to the stored weights of norms.
    output_norms: bool = False  # The outputs of the mixer and the feed-forward go through a norm too ("sandwich norm").
    layer_scalars: bool = False  # Each layer ends by multiplying the residual stream by a stored number.
    embedding_scale: float = 1.0
    logit_cap: Positive | None = None  # Gemma's soft cap on the logits.
    encoder: EncoderSpec | None = None  # Set only for an encoder like BERT, which `model/encoder.py` runs.
    draft_head: DraftHeadSpec | None = None  # Set only for a draft head, which `model/draft_head.py` runs.
