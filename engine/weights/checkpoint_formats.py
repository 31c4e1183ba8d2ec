"""Chooses the reader for a checkpoint's weights, or says which part of their format is not supported.

Choosing needs only the config files, and no torch, so a model is refused before its weights are downloaded.

The quantization config's keys that are not read here are safe to ignore. They list the quantized matrices (each
matrix's own tensors tell its format), quantize activations or the KV cache (we do not apply that), record how the
checkpoint was calibrated, or choose another engine's kernels.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from chairlift.engine.errors import StartError
from chairlift.engine.model.families.fields import Fields, explain_config_errors, require
from chairlift.engine.weights.text_files import read_json

# Quantizers also write their settings to files of their own. Each file maps to the `quant_method` that it implies.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "gptq",
    "quantization_config.json": "auto-round",
}
UNNAMED_METHOD = "(unnamed)"  # An error shows this if config.json gives no `quant_method`.
OLDER_KEY_NAMES = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
# With any of these keys set, the stored weights alone do not give the model's answers.
UNSUPPORTED_KEYS = {
    "rotation": "rotated weights",
    "rotation_config": "rotated weights",
    "spinquant_config": "rotated weights",
    "transform_config": "rotated weights",
    "pre_quant_scale": "scales for its matrices' inputs",
    "adapter": "an adapter that corrects its weights",
    "moe_sparsity_config": "experts pruned layer by layer",
}
WHOLE_ROW = -1  # The group size that means one scale for each row.
FP8_TILE = (128, 128)  # The rows and inputs that share a scale in block-wise FP8.
NVFP4_GROUP_SIZE = 16
MAX_TILE_SIDE = 1 << 30
TileRows = Annotated[int, Meta(ge=1, le=MAX_TILE_SIDE)]
TileInputs = Annotated[int, Meta(ge=1, le=MAX_TILE_SIDE, multiple_of=8)]


class Quantization(Struct, frozen=True):
    """The options of the safetensors readers. Each matrix's shapes show which of `bits` and `tiles` it has."""

    bits: list[int] = []  # The possible widths of the integers that are packed in int32 words.
    # The possible sizes of a tile: the rows and inputs that share a scale. A whole row or matrix is always possible.
    tiles: list[tuple[TileRows, TileInputs]] = []
    # Each flag below is set only if it holds for every quantized matrix, so the first two may both be false.
    symmetric: bool = False
    asymmetric: bool = False
    act_order: bool = False
    zero_points_less_one: bool = False  # GPTQ's first layout stores each zero point minus one.


class ReaderConfig(Struct, frozen=True):
    name: str  # "gguf", "safetensors" for unquantized weights, or a key of `QUANTIZED_FORMATS`.
    options: Fields


def group_tiles(sizes: Iterable[int]) -> list[tuple[int, int]]:
    """The tile, (rows, inputs), for each quantization group size."""
    tiles = [(1, size) for size in sizes if size != WHOLE_ROW]
    for _, size in tiles:
        require("quantization's group size", int(size), range(16, MAX_TILE_SIDE, 16))
    return tiles


def read_fp8_options(quantization: Fields) -> Quantization:
    require("FP8 format", quantization.get("fmt", "e4m3"), ("e4m3",))
    for key in ("expert_dtype", "store_dtype"):
        require(f"FP8 {key}", quantization.get(key, "fp8"), ("fp8",))
    return Quantization(tiles=[quantization.get("weight_block_size", FP8_TILE)])


def read_integer_schemes(quantization: Fields) -> list[Fields]:
    """AWQ's or GPTQ's default settings, followed by each set of overrides that `dynamic` gives to some matrices."""
    require("pack_dtype", quantization.get("pack_dtype", "int32"), ("int32",))
    defaults = {"group_size": 128, "sym": False, "desc_act": False} | quantization
    return [defaults, *(defaults | (overrides or {}) for overrides in quantization.get("dynamic", {}).values())]


def read_awq_options(quantization: Fields) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        require("AWQ layout", quantization.get(key, "gemm").lower(), ("gemm",))
    if quantization.get("backend") == "llm-awq":
        raise StartError("This model's AWQ layout, llm-awq, is not supported.")
    schemes = read_integer_schemes({"bits": 4} | quantization)
    for scheme in schemes:
        require("number of AWQ bits", scheme["bits"], (4,))
    return Quantization(tiles=group_tiles(scheme["group_size"] for scheme in schemes))


def read_gptq_options(quantization: Fields) -> Quantization:
    layout = (quantization.get("checkpoint_format") or quantization.get("format") or "gptq").lower()
    require("GPTQ layout", "marlin" if quantization.get("is_marlin_format") else layout, ("gptq", "gptq_v2"))
    schemes = read_integer_schemes(quantization)
    for scheme in schemes:
        require("number of GPTQ bits", scheme["bits"], (4, 8))
    return Quantization(
        bits=[scheme["bits"] for scheme in schemes],
        tiles=group_tiles(scheme["group_size"] for scheme in schemes),
        symmetric=all(scheme["sym"] for scheme in schemes),
        act_order=all(scheme["desc_act"] and scheme["group_size"] != WHOLE_ROW for scheme in schemes),
        zero_points_less_one=layout == "gptq",
    )


# AutoRound stores its weights in the layouts of GPTQ and AWQ. Each `packing_format` maps to a method and a layout.
AUTO_ROUND_LAYOUTS = {
    "auto_round:auto_gptq": ("gptq", "gptq"),
    "auto_round:gptq": ("gptq", "gptq"),
    "auto_round:gptqmodel": ("gptq", "gptq_v2"),
    "auto_round": ("gptq", "gptq_v2"),
    "auto_round:auto_awq": ("awq", "gemm"),
    "auto_round:awq": ("awq", "gemm"),
}


def translate_auto_round(quantization: Fields) -> Fields:
    """Rewrites AutoRound's settings as GPTQ's or AWQ's. Its `extra_config` holds overrides for some matrices."""
    backend = quantization.get("backend", "")  # Older exports name their layout here.
    packing = quantization.get("packing_format") or (backend if "auto_round" in backend else "auto_round:gptq")
    require("AutoRound packing_format", packing, AUTO_ROUND_LAYOUTS)
    method, layout = AUTO_ROUND_LAYOUTS[packing]
    defaults: Fields = {"bits": 4, "data_type": "int"} | quantization
    overrides = {name: defaults | without_nulls(keys) for name, keys in quantization.get("extra_config", {}).items()}
    quantized = {name: scheme for name, scheme in overrides.items() if scheme["bits"] < 16}
    for scheme in (defaults, *quantized.values()):
        require("AutoRound data_type", scheme["data_type"], ("int",))
    return defaults | {"quant_method": method, "checkpoint_format": layout, "dynamic": quantized}


FLOAT8_SCHEMES = ("float8 by channel", "float8 by tensor", "float8 by block")
INT8_SCHEMES = ("int8 by channel", "int8 by tensor", "int8 by group")
# The schemes that we support in each format of compressed-tensors.
COMPRESSED_TENSORS_SCHEMES = {
    "float-quantized": FLOAT8_SCHEMES,
    "int-quantized": INT8_SCHEMES,
    "naive-quantized": FLOAT8_SCHEMES + INT8_SCHEMES,
    "pack-quantized": ("int4 by channel", "int4 by tensor", "int4 by group", *INT8_SCHEMES),
    "nvfp4-pack-quantized": ("float4 by tensor_group",),
    "mxfp4-pack-quantized": ("float4 by group",),
}
FLOAT4_GROUP_SIZES = {"nvfp4-pack-quantized": NVFP4_GROUP_SIZE, "mxfp4-pack-quantized": 32}


def read_compressed_tensors_options(quantization: Fields) -> Quantization:
    """A checkpoint in which only the KV cache or the activations are quantized has no schemes for weights."""
    layouts = (*COMPRESSED_TENSORS_SCHEMES, "mixed-precision", "dense")
    require("compressed-tensors format", quantization.get("format", "dense"), layouts)
    require("sparsity format", quantization.get("sparsity_config", {}).get("format", "dense"), ("dense",))
    groups = [group for group in quantization.get("config_groups", {}).values() if group.get("weights")]
    schemes = [group["weights"] for group in groups]
    for group, scheme in zip(groups, schemes, strict=True):
        layout = group.get("format") or quantization["format"]
        require("compressed-tensors format", layout, COMPRESSED_TENSORS_SCHEMES)
        name = f"{scheme['type']}{scheme['num_bits']} by {scheme['strategy']}"
        require(f"{layout} scheme", name, COMPRESSED_TENSORS_SCHEMES[layout])
        if layout in FLOAT4_GROUP_SIZES:
            require(f"{layout} group size", scheme["group_size"], (FLOAT4_GROUP_SIZES[layout],))
    block_shapes = [scheme["block_structure"] for scheme in schemes if scheme["strategy"] == "block"]
    return Quantization(
        bits=[scheme["num_bits"] for scheme in schemes],
        tiles=block_shapes + group_tiles(scheme["group_size"] for scheme in schemes if scheme["strategy"] == "group"),
        asymmetric=all(scheme.get("symmetric") is False for scheme in schemes),
        act_order=all(scheme.get("actorder") in ("group", "dynamic", True) for scheme in schemes),
    )


def read_modelopt_options(quantization: Fields) -> Quantization:
    is_mixed = quantization["quant_algo"].upper() == "MIXED_PRECISION"
    for scheme in quantization["quantized_layers"].values() if is_mixed else [quantization]:
        algorithm = str(scheme["quant_algo"]).upper()
        supported = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
        require("ModelOpt quant_algo", algorithm, supported)
        if algorithm.endswith("NVFP4"):
            require("NVFP4 group size", int(scheme.get("group_size", NVFP4_GROUP_SIZE)), (NVFP4_GROUP_SIZE,))
    return Quantization(tiles=[FP8_TILE])


# For each `quant_method`, the function that checks its settings and returns its reader's options.
QUANTIZED_FORMATS: dict[str, Callable[[Fields], Quantization]] = {
    "awq": read_awq_options,
    "compressed-tensors": read_compressed_tensors_options,
    "fp8": read_fp8_options,
    "gptq": read_gptq_options,
    "modelopt": read_modelopt_options,
    "mxfp4": lambda _: Quantization(),
}


def choose_reader(config_json: Fields, folder: Path) -> ReaderConfig:
    with explain_config_errors():
        quantization = find_settings(config_json, folder)
        if not quantization:
            return ReaderConfig("safetensors", options={})
        for key, meaning in UNSUPPORTED_KEYS.items():
            if quantization.get(key):
                raise StartError(f"This model's quantization has {meaning} (`{key}`), which is not supported.")
        if quantization["quant_method"] == "auto-round":
            quantization = translate_auto_round(quantization)
        method = quantization["quant_method"]
        require("quantization", method, QUANTIZED_FORMATS)
        options = msgspec.to_builtins(QUANTIZED_FORMATS[method](quantization))
        msgspec.convert(options, Quantization)  # Checks the types and ranges of the options.
        return ReaderConfig(method, options)


def find_settings(config_json: Fields, folder: Path) -> Fields:
    """The quantization settings of config.json, with any missing keys taken from the same quantizer's own file."""
    config = config_json | (config_json.get("text_config") or {})
    sources = [(config.get("quantization_config") or config.get("compression_config"), UNNAMED_METHOD)]
    sources += [(read_json(folder / name), method) for name, method in SETTINGS_FILES.items()]
    all_settings = [normalize_settings(settings, method) for settings, method in sources if settings]
    merged: Fields = {}
    for settings in all_settings:
        if settings["quant_method"] == all_settings[0]["quant_method"]:
            merged = settings | merged
    return merged


def normalize_settings(settings: Fields, implied_method: str) -> Fields:
    """Renames older keys, drops nulls, and sets `quant_method` in lower case."""
    settings = settings | (settings.get("quantization") or {})  # ModelOpt nests its settings.
    settings = {OLDER_KEY_NAMES.get(key, key): value for key, value in without_nulls(settings).items()}
    # AWQ's files have the same names as GPTQ's, so only their keys tell them apart.
    if implied_method == "gptq" and settings.keys() & {"zero_point", "version"}:
        implied_method = "awq"
    method = "modelopt" if "quant_algo" in settings else settings.get("quant_method", implied_method).lower()
    return settings | {"quant_method": method}


def without_nulls(settings: Fields) -> Fields:
    return {key: value for key, value in settings.items() if value is not None}
