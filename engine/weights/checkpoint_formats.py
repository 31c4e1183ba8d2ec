"""Chooses the reader for a checkpoint's weights, or refuses their format by name.

This needs only `config.json`, and no torch, so a model is refused before its weights are downloaded.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Struct

from chairlift.engine.model.families.fields import Fields, explain_config_errors, require
from chairlift.engine.model.specs.sublayer import Size


class CheckpointFormat(NamedTuple):
    reader: str  # A module in `readers/`.
    # Checks `quantization_config`, and makes the reader's options of it. By default the reader gets all of it.
    read_options: Callable[[Fields], Fields] = dict


class ReaderConfig(Struct, frozen=True):
    module: str
    options: Fields


def read_fp8_options(quantization: Fields) -> Fields:
    require("FP8 format", quantization.get("fmt", "e4m3"), ("e4m3",))
    return fp8_options(quantization.get("weight_block_size"))


def read_compressed_tensors_options(quantization: Fields) -> Fields:
    """What it says of activations is ignored: they are never rounded to FP8."""
    require("compressed-tensors format", quantization.get("format"), ("float-quantized", "naive-quantized"))
    require("compressed-tensors transform", quantization.get("transform_config") or None, (None,))
    schemes = [group["weights"] for group in quantization["config_groups"].values()]
    for scheme in schemes:
        name = f"{scheme['type']}{scheme['num_bits']} by {scheme['strategy']}"
        require("compressed-tensors scheme", name, ("float8 by channel", "float8 by tensor", "float8 by block"))
    return fp8_options(schemes[-1].get("block_structure"))


def fp8_options(tile: object) -> Fields:
    """`tile` is the rows and columns that share one scale. Without it, a scale is a whole row's or a whole matrix's."""
    return {"fp8_tile": msgspec.convert(tile, tuple[Size, Size] | None)}


# By the `quant_method` of `quantization_config`.
QUANTIZED_FORMATS = {
    "fp8": CheckpointFormat("safetensors", read_fp8_options),
    "compressed-tensors": CheckpointFormat("safetensors", read_compressed_tensors_options),
}


def choose_reader(config_json: Fields) -> ReaderConfig:
    with explain_config_errors():
        text_config = config_json.get("text_config") or {}
        quantization = (config_json | text_config).get("quantization_config")
        if not quantization:
            return ReaderConfig("safetensors", options={})
        method = quantization.get("quant_method", "of no name")
        require("quantization", method, list(QUANTIZED_FORMATS))
        checkpoint_format = QUANTIZED_FORMATS[method]
        return ReaderConfig(checkpoint_format.reader, checkpoint_format.read_options(quantization))
