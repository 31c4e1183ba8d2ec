"""llama.cpp's converter fuses some of a model's tensors, and reorders the rows of others. This module undoes both."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.delta_net import DeltaNetSpec
from chairlift.engine.weights.gguf.tensors import StoredTensor
from chairlift.kernels.weight import Weight


def split_fused(tensors: dict[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """The tensors that the file would have if none were fused."""
    tensors = dict(tensors)
    for index, layer in enumerate(config.layers):
        for fused, parts in possible_fusions(layer.mixer):
            for suffix in ("weight", "bias"):
                name = f"blk.{index}.{fused}.{suffix}"
                if name in tensors:
                    rows = {f"blk.{index}.{part}.{suffix}": count for part, count in parts.items()}
                    tensors |= split_rows(name, tensors.pop(name), rows)
    return tensors


def possible_fusions(mixer: object) -> Iterator[tuple[str, dict[str, int]]]:
    """The fused tensors that an attention or recurrent sublayer (`mixer`) may have, with their parts' row counts."""
    if isinstance(mixer, AttentionSpec):
        query_rows = mixer.heads * mixer.head_size * (2 if mixer.output_gate else 1)
        kv_rows = mixer.kv_heads * mixer.head_size
        yield "attn_qkv", {"attn_q": query_rows, "attn_k": kv_rows, "attn_v": kv_rows}
    if isinstance(mixer, DeltaNetSpec):
        yield "attn_qkv_gate", {"attn_qkv": 2 * mixer.key_width + mixer.value_width, "attn_gate": mixer.value_width}
        yield "ssm_beta_alpha", {"ssm_beta": mixer.value_heads, "ssm_alpha": mixer.value_heads}


def split_rows(name: str, tensor: StoredTensor, rows: dict[str, int]) -> dict[str, StoredTensor]:
    expected = sum(rows.values())
    if tensor.shape[0] != expected:
        raise StartError(f"The tensor {name} has {tensor.shape[0]} rows; the file's metadata implies {expected}.")
    parts = {}
    start = 0
    for part, count in rows.items():
        parts[part] = tensor.part(start, count)
        start += count
    return parts


def deinterleave(rows: Tensor, head_size: int) -> Tensor:
    """Reorders each head's rows from interleaved RoPE pairs, (a0, b0, a1, b1), to two halves, (a0, a1, b0, b1)."""
    if len(rows) % head_size:  # The caller's shape check will refuse the tensor.
        return rows
    return torch.unflatten(rows, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def regroup_rows(rows: Tensor, spec: DeltaNetSpec, parameter: str) -> Tensor:
    """The file assigns value heads to key heads round-robin. We keep each key head's value heads together."""
    match parameter:
        case "in_proj_qkv.weight" | "conv.weight" if len(rows) == 2 * spec.key_width + spec.value_width:
            queries_and_keys, values = torch.split(rows, [2 * spec.key_width, spec.value_width])
            return torch.cat([queries_and_keys, regroup(values, spec)])
        case "in_proj_z.weight" if len(rows) == spec.value_width:
            return regroup(rows, spec)
        # These have a row for each value head. transformers calls the last two `A_log` and `dt_bias`.
        case "in_proj_a.weight" | "in_proj_b.weight" | "log_decay" | "rate_bias" if len(rows) == spec.value_heads:
            return regroup(rows, spec)
    return rows


def regroup_columns(matrix: Weight, spec: DeltaNetSpec) -> Weight:
    """Like `regroup_rows`, for the columns of out_proj.

    A quantization block may span two heads, so quantized columns cannot move. Setting `Weight.order` makes the kernels
    permute the input vector instead.
    """
    if spec.key_heads == spec.value_heads or matrix.shape[1] != spec.value_width:
        return matrix
    column_of_input = regroup(torch.arange(spec.value_width), spec)
    is_quantized = matrix.format.group > 0
    if is_quantized:
        return replace(matrix, order=column_of_input.argsort().int())
    return Weight.dense(matrix.values[:, column_of_input])


def regroup(rows: Tensor, spec: DeltaNetSpec) -> Tensor:
    by_head = torch.unflatten(rows, 0, (spec.value_heads // spec.key_heads, spec.key_heads, -1))
    return by_head.transpose(0, 1).flatten(0, 2)
