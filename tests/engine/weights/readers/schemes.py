"""Rewrites a tiny checkpoint in each quantized safetensors format.

compressed-tensors packs and dequantizes its own formats, and transformers dequantizes gpt-oss's. The tools of AWQ, GPTQ
and ModelOpt are too heavy for the tests, so their layouts are written out here, a number at a time.
"""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import TINY_MODELS, edit_json, load_reference, replace_tensors, save_checkpoint

GROUP = 32
SIZES = {"vocab_size": 304, "hidden_size": 64, "intermediate_size": 128, "head_dim": 32}


class Scheme(NamedTuple):
    config: dict
    quantize: Callable  # From a matrix to its stored tensors, by their last names, and the matrix that they stand for.


def pack_words(numbers, bits):
    """Along the first dimension, from a word's lowest bits on."""
    places = numbers.long().unflatten(0, (-1, 32 // bits)).unbind(1)
    return sum(number << (bits * place) for place, number in enumerate(places)).to(torch.int32).contiguous()


def round_to_integers(matrix, bits, symmetric, group_index):
    """Everything is [inputs or groups, outputs]. The zero points take every value, zero too."""
    shape = (int(group_index.max()) + 1, len(matrix))
    scales = (matrix.abs().max() / 2**bits * (2 + torch.rand(shape))).half()
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    codes = (matrix.T / scales[group_index] + zeros[group_index]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, ((codes - zeros[group_index]) * scales[group_index]).T


def gptq(bits, layout="gptq", sym=False, desc_act=False, group_size=GROUP):
    def quantize(matrix):
        inputs = matrix.shape[1]
        # Matrices that read the same input have the same order.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if desc_act else torch.arange(inputs)
        group_index = order // (inputs if group_size == -1 else group_size)
        codes, scales, zeros, dequantized = round_to_integers(matrix, bits, sym, group_index)
        tensors = {
            "qweight": pack_words(codes, bits),
            "qzeros": pack_words(zeros.T - 1 if layout == "gptq" else zeros.T, bits).T,
            "scales": scales,
            "g_idx": group_index.int(),
            "bias": torch.zeros(len(matrix)),
        }
        return tensors, dequantized

    config = {"bits": bits, "checkpoint_format": layout, "sym": sym, "desc_act": desc_act, "group_size": group_size}
    return Scheme({"quant_method": "gptq"} | config, quantize)


def quantize_to_awq(matrix):
    def pack(numbers):
        return pack_words(numbers.unflatten(1, (-1, 4, 2)).mT.flatten(1).T, 4).T  # Even outputs first, then odd ones.

    codes, scales, zeros, dequantized = round_to_integers(matrix, 4, False, torch.arange(matrix.shape[1]) // GROUP)
    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}, dequantized


def labelled(scheme, **settings):
    return Scheme(scheme.config | settings, scheme.quantize)


def auto_round(packing_format, quantize):
    config = {"quant_method": "auto-round", "packing_format": packing_format, "data_type": "int", "sym": False}
    return Scheme(config | {"bits": 4, "group_size": GROUP}, quantize)


def compressed_tensors(preset, layout):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights
    if weights.group_size == 128:
        weights.group_size = GROUP
    compressor = BaseCompressor.get_value_from_registry(layout)

    def quantize(matrix):
        state = {"weight": matrix}
        if weights.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
        groups = matrix.unflatten(1, (-1, weights.group_size or matrix.shape[1]))
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), weights, state.get("weight_global_scale"))
        tensors = compressor.compress(state | {"weight_scale": scales, "weight_zero_point": zeros}, scheme)
        if weights.strategy != "tensor_group":
            return tensors, compressor.decompress(tensors, scheme)["weight"]
        levels = unpack_fp4_from_uint8(tensors["weight_packed"], *matrix.shape).float()  # `decompress` gives bfloat16.
        scales = tensors["weight_scale"].float()
        return tensors, dequantize(levels, scales, args=weights, global_scale=tensors["weight_global_scale"])

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Scheme({"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, quantize)


def quantize_to_modelopt_nvfp4(matrix):
    """The bytes are those of compressed-tensors, but the global scale is a factor and not a divisor."""
    tensors, dequantized = SCHEMES["NVFP4"].quantize(matrix)
    renamed = {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"].squeeze(),
        "input_scale": torch.ones(()),
    }
    return renamed, dequantized


def quantize_to_modelopt_fp8(matrix):
    scale = matrix.abs().max() / 448
    values = (matrix / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.ones(())}, values.float() * scale


SCHEMES = {
    "AWQ": Scheme({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, quantize_to_awq),
    "GPTQ": gptq(4),
    "GPTQ v2": gptq(4, layout="gptq_v2"),
    "GPTQ symmetric by row": gptq(4, sym=True, group_size=-1),
    "GPTQ act-order": gptq(4, desc_act=True),
    "GPTQ-8 act-order": gptq(8, desc_act=True),
    "GPTQ symmetric with true zero points": labelled(gptq(4, layout="gptq_v2", sym=True), checkpoint_format="gptq"),
    "GPTQ-8 symmetric with true zero points": labelled(gptq(8, layout="gptq_v2", sym=True), checkpoint_format=None),
    "AutoRound as GPTQ": auto_round("auto_round:auto_gptq", gptq(4).quantize),
    "AutoRound as GPTQ v2": auto_round("auto_round:gptqmodel", gptq(4, layout="gptq_v2").quantize),
    "AutoRound as AWQ": auto_round("auto_round:auto_awq", quantize_to_awq),
    "W4A16": compressed_tensors("W4A16", "pack-quantized"),
    "W4A16 asymmetric": compressed_tensors("W4A16_ASYM", "pack-quantized"),
    "W8A16": compressed_tensors("W8A16", "pack-quantized"),
    "W8A8": compressed_tensors("W8A8", "int-quantized"),
    "FP8": compressed_tensors("FP8_DYNAMIC", "float-quantized"),
    "NVFP4": compressed_tensors("NVFP4A16", "nvfp4-pack-quantized"),
    "MXFP4": compressed_tensors("MXFP4A16", "mxfp4-pack-quantized"),
    "ModelOpt NVFP4": Scheme({"quant_algo": "NVFP4"}, quantize_to_modelopt_nvfp4),
    "ModelOpt FP8": Scheme({"quant_method": "modelopt", "quant_algo": "FP8"}, quantize_to_modelopt_fp8),
}


def save_quantized(folder, model, scheme, kept=()):
    """Returns transformers' model of the dequantized weights. A matrix stays as it is if its name has one of `kept`."""
    model_type, fields = TINY_MODELS[model]
    expert_sizes = {name: 64 for name in fields if name.endswith("_intermediate_size")}
    save_checkpoint(folder, model_type, **fields | SIZES | expert_sizes | {"dtype": torch.float32})
    plain = load_file(folder / "model.safetensors")
    stored = dict(plain)
    for name, matrix in list(plain.items()):
        if name.endswith(("_proj.weight", "lm_head.weight")) and not any(part in name for part in kept):
            tensors, plain[name] = SCHEMES[scheme].quantize(matrix)
            del stored[name]
            stored = {name.removesuffix("weight") + last: each for last, each in tensors.items()} | stored
    return rewrite(folder, plain, stored, SCHEMES[scheme].config)


def save_gpt_oss_in_mxfp4(folder):
    model_type, fields = TINY_MODELS["gpt-oss"]
    plain = load_file(save_checkpoint(folder, model_type, **fields | SIZES) / "model.safetensors")
    stored = dict(plain)
    for name in [name for name, tensor in plain.items() if tensor.dim() == 3]:
        experts, inputs, outputs = stored.pop(name).shape
        random_bytes = functools.partial(torch.randint, dtype=torch.uint8)
        blocks = stored[f"{name}_blocks"] = random_bytes(256, (experts, outputs, inputs // 32, 16))
        scales = stored[f"{name}_scales"] = random_bytes(120, 124, (experts, outputs, inputs // 32))
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    return rewrite(folder, plain, stored, {"quant_method": "mxfp4"})


def rewrite(folder, plain, stored, config):
    replace_tensors(folder, {name: tensor.float().contiguous() for name, tensor in plain.items()})
    reference = load_reference(folder)
    replace_tensors(folder, {name: tensor.contiguous() for name, tensor in stored.items()})
    if "quant_method" in config:
        edit_json(folder / "config.json", quantization_config=config)
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    return reference
