"""One rank's share of a model's description. The decoder is built from that, and knows nothing of ranks."""

from msgspec.structs import replace

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import AttentionSpec, ExpertsSpec, Layer, ModelConfig

MOST_RANKS = 64


def split_config(config: ModelConfig, ranks: int) -> ModelConfig:
    if not can_split(config, ranks):
        sizes = ", ".join(str(size) for size in range(1, MOST_RANKS + 1) if can_split(config, size))
        raise StartError(f"This model cannot be split over {ranks} ranks. These sizes work: {sizes}.")
    return replace(config, layers=tuple(split_layer(layer, ranks) for layer in config.layers))


def can_split(config: ModelConfig, ranks: int) -> bool:
    for layer in config.layers:
        mixer, feed_forward = layer.mixer, layer.feed_forward
        counts = [feed_forward.inner, feed_forward.shared_inner if isinstance(feed_forward, ExpertsSpec) else 0]
        if isinstance(mixer, AttentionSpec):  # With more ranks than KV heads, several ranks hold the same one.
            counts += [mixer.heads, mixer.kv_heads if ranks % mixer.kv_heads else 0]
        else:
            counts += [mixer.key_heads, mixer.value_heads]
        if any(count % ranks for count in counts):
            return False
    return True


def split_layer(layer: Layer, ranks: int) -> Layer:
    mixer, feed_forward = layer.mixer, replace(layer.feed_forward, inner=layer.feed_forward.inner // ranks)
    if isinstance(feed_forward, ExpertsSpec):
        feed_forward = replace(feed_forward, shared_inner=feed_forward.shared_inner // ranks)
    if isinstance(mixer, AttentionSpec):
        return Layer(replace(mixer, heads=mixer.heads // ranks, kv_heads=max(1, mixer.kv_heads // ranks)), feed_forward)
    return Layer(
        replace(mixer, key_heads=mixer.key_heads // ranks, value_heads=mixer.value_heads // ranks), feed_forward
    )
