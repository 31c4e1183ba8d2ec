"""Estimates the memory that a model takes, so that a model that cannot fit is refused before it is loaded."""

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.dense_formats import OUTPUT_PROJECTION_SHARE, DenseFormats, max_bytes_per_weight
from chairlift.engine.model.rope import rotated_pairs
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.weights.readers import CheckpointReader
from chairlift.kernels.interface import Kernels
from chairlift.kernels.weight_format import INT4


def weights_size(reader: CheckpointReader, config: ModelConfig, dense_formats: DenseFormats, ranks: int = 1) -> int:
    """The bytes of one rank's loaded weights.

    `dense_formats` says what matrices that are stored unquantized become at loading. Each of their weights is first
    counted as `layer_bytes`, the average in a decoder layer. `extra_bytes` corrects for matrices in other formats.
    """
    vocab_weights = config.vocab_size * config.hidden_size * (1 if config.tie_word_embeddings else 2)
    extra_bytes = vocab_weights * (max_bytes_per_weight(dense_formats.vocabulary) - dense_formats.layer_bytes)
    if reader.has_act_order():
        extra_bytes += count_dequantized_weights(config, ranks) * (dense_formats.layer_bytes - INT4.bytes_per_weight)
    return (reader.loaded_bytes(max_bytes_per_float=dense_formats.layer_bytes) + round(extra_bytes)) // ranks


def count_dequantized_weights(config: ModelConfig, ranks: int) -> float:
    """With GPTQ's act-order, experts and row-parallel matrices must be dequantized. Estimates their parameters."""
    costs = [sublayer.cost(config.hidden_size) for layer in config.layers for sublayer in layer.sublayers]
    in_experts = sum(cost.expert_weights for cost in costs)  # A cost holds parameter counts.
    # The row-parallel matrices are o_proj and down_proj, which have about this share of their sublayers' parameters.
    row_parallel = OUTPUT_PROJECTION_SHARE * sum(cost.weights for cost in costs) if ranks > 1 else 0
    return in_experts + row_parallel


def rope_tables_size(config: ModelConfig, positions: int) -> int:
    """The bytes for a float32 cosine and sine of each position and frequency. Layers with the same RoPE share them."""
    mixers = [layer.mixer for layer in config.layers]
    tables = {(mixer.rope, mixer.head_size) for mixer in mixers if isinstance(mixer, AttentionSpec)}
    return sum(8 * positions * rotated_pairs(rope, head_size) for rope, head_size in tables)


def check_memory(subject: str, needed: int, kernels: Kernels) -> None:
    """`subject` is the words, such as "The weights need", that the error puts before the `needed` bytes."""
    free = kernels.device.free_bytes()
    if needed > free:
        raise StartError(f"Too little memory. {subject} {needed / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB is free.")
