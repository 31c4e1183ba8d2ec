"""Grouped-query attention with RoPE, over the whole context or a sliding window."""

from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

from chairlift.engine.model.specs.sublayer import Cost, Positive, Size, SublayerSpec

BYTES_PER_KV_ELEMENT = 2


class Rope(Struct, frozen=True):
    """Rotary position embeddings. The fields have transformers' names."""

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
    frequency_divisors: tuple[Positive, ...] = ()  # GGUF stores Llama 3's scaling as a divisor for each frequency.


class AttentionSpec(SublayerSpec, frozen=True, tag="attention"):
    heads: Size
    kv_heads: Size
    head_size: Annotated[int, Meta(ge=2, le=512, multiple_of=2)]
    rope: Rope
    window: Size | None = None
    scale: float | None = None  # The factor for the attention scores. The default is 1 / sqrt(head_size).
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # Each head's query and key go through an RMS norm.
    value_norm: bool = False  # Each head's value goes through an RMS norm that has no learned weight.
    value_is_key: bool = False  # The key projection also gives the values.
    output_gate: bool = False  # The query projection also gives a sigmoid gate for each head's output.
    sinks: bool = False  # Attention sinks: each head's softmax has an extra learned score, with no value vector.
    query_beta: float = 0.0  # Llama 4's beta, which scales up the queries at long positions (`rope.query_scales`).
    kv_source_layer: int | None = None  # The earlier layer whose KV cache this layer reads, in place of its own.
    sees_whole_images: bool = False  # An image's tokens also attend to the later tokens of the same image.
    skips_first_key: bool = False  # Position 0 is not attended to, since a draft head has no key there.
    input_size: Size | None = None  # The width of the input to the queries, keys and values, if not the hidden size.
    # For multimodal RoPE: how many pairs follow each of an image's time, height and width. Text does not need it.
    mrope_section: tuple[int, int, int] | None = None

    @property
    def has_own_cache(self) -> bool:
        return self.kv_source_layer is None

    def can_split(self, ranks: int) -> bool:
        """Whether the heads divide among tensor-parallel ranks. With more ranks than KV heads, KV heads are copied."""
        kv_heads_fit = self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        return self.heads % ranks == 0 and kv_heads_fit

    def split(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks, kv_heads=max(1, self.kv_heads // ranks))

    def lora_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        query_width = self.heads * self.head_size
        kv_width = self.kv_heads * self.head_size
        return {
            "attention.q_proj": (2 * query_width if self.output_gate else query_width, hidden_size),
            "attention.k_proj": (kv_width, hidden_size),
            "attention.v_proj": (kv_width, hidden_size),
            "attention.o_proj": (hidden_size, query_width),
        }

    def cost(self, hidden_size: int) -> Cost:
        query_width = self.heads * self.head_size
        kv_width = 2 * self.kv_heads * self.head_size
        gate_width = query_width if self.output_gate else 0
        own_kv_width = kv_width if self.has_own_cache else 0
        return Cost(
            weights=hidden_size * (2 * query_width + gate_width + own_kv_width),  # The 2 is for q_proj and o_proj.
            flops_per_key=4 * query_width,  # One multiply-add for each element of the key and of the value.
            bytes_per_key=kv_width * BYTES_PER_KV_ELEMENT,
            window=self.window,
        )
