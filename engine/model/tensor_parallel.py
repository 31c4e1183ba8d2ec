"""The description of one rank's shard of a model, under tensor parallelism.

The decoder is built from that description as if the shard were a whole model. The frontend imports this module, and
must not load torch. So the part of tensor parallelism that needs torch is in `weights/tensor_parallel.py`.
"""

from msgspec.structs import replace

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import Layer, ModelConfig

MAX_SUGGESTED_RANKS = 64


def split_config(config: ModelConfig, ranks: int) -> ModelConfig:
    if not can_split(config, ranks):
        sizes = [str(size) for size in range(1, MAX_SUGGESTED_RANKS + 1) if can_split(config, size)]
        raise StartError(f"This model cannot be split over {ranks} ranks. These sizes work: {', '.join(sizes)}.")
    return replace(config, layers=tuple(split_layer(layer, ranks) for layer in config.layers))


def can_split(config: ModelConfig, ranks: int) -> bool:
    return all(sublayer.can_split(ranks) for layer in config.layers for sublayer in layer.sublayers)


def split_layer(layer: Layer, ranks: int) -> Layer:
    mixer, feed_forward, *extras = (sublayer.split(ranks) for sublayer in layer.sublayers)
    return Layer(mixer, feed_forward, tuple(extras))
