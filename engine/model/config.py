"""The description of a decoder: all that the one model definition needs to know about a family."""

from typing import Annotated

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    """The fields have transformers' names."""

    rope_type: str
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Size = 8192
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


class AttentionSpec(Struct, frozen=True, tag=True):
    heads: Size
    kv_heads: Size
    head_size: Annotated[int, Meta(ge=2, le=512, multiple_of=2)]
    rope: Rope
    window: Size | None = None
    scale: float | None = None  # Of the scores. By default, one over the root of the head size.
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False
    value_norm: bool = False
    value_is_key: bool = False  # One projection gives both.
    output_gate: bool = False
    cache_of: int | None = None  # The earlier layer whose keys and values it reads, having none of its own.


class DeltaNetSpec(Struct, frozen=True, tag=True):
    key_heads: Size
    value_heads: Size
    key_size: Annotated[int, Meta(ge=4, le=256, multiple_of=4)]
    value_size: Size
    taps: Annotated[int, Meta(ge=2, le=8)]


class MlpSpec(Struct, frozen=True, tag=True):
    inner: Size
    bias: bool = False


class ExpertsSpec(Struct, frozen=True, tag=True):
    count: Size
    chosen: Size
    inner: Size
    normalised: bool
    shared_inner: int = 0


class Layer(Struct, frozen=True):
    mixer: AttentionSpec | DeltaNetSpec
    feed_forward: MlpSpec | ExpertsSpec


class ModelConfig(Struct, frozen=True):
    vocab_size: Size
    hidden_size: Size
    context: Size
    layers: Annotated[tuple[Layer, ...], Meta(min_length=1)]
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    dtype: str | None = None
    float8_block: tuple[Size, Size] | None = None  # The weights that share a scale, unless whole rows do.
    gelu: bool = False
    norm_offset: float = 0.0  # Added to the stored weights of norms.
    sandwiched: bool = False  # Each update is normalised too, and each layer ends by scaling the stream.
    embedding_scale: float = 1.0
    layer_input_size: int = 0  # Of the embedding that each layer has of its own.
    logit_cap: Positive | None = None
