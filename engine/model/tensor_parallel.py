"""Tensor parallelism, in the description: the sizes of one rank's shard of the model.

The decoder is built from those sizes as if they were a whole model's. The part of tensor parallelism that needs torch,
and so cannot be in the frontend, is `weights/tensor_parallel.py`.
"""

from msgspec.structs import replace

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import Layer, ModelConfig

MOST_RANKS_SUGGESTED = 64


def split_config(config: ModelConfig, ranks: int) -> ModelConfig:
    if not can_split(config, ranks):
        sizes = [str(size) for size in range(1, MOST_RANKS_SUGGESTED + 1) if can_split(config, size)]
        raise StartError(f"This model cannot be split over {ranks} ranks. These sizes work: {', '.join(sizes)}.")
    return replace(config, layers=tuple(split_layer(layer, ranks) for layer in config.layers))


def can_split(config: ModelConfig, ranks: int) -> bool:
    return all(sublayer.can_split(ranks) for layer in config.layers for sublayer in layer.sublayers)


def split_layer(layer: Layer, ranks: int) -> Layer:
    return Layer(
        mixer=layer.mixer.split(ranks),
        feed_forward=layer.feed_forward.split(ranks),
        extras=tuple(extra.split(ranks) for extra in layer.extras),
    )
