"""The table of cosines and sines for rotary position embeddings (RoPE), with linear, Llama 3 and YaRN scaling."""

import math

import torch
from torch import Tensor

from chairlift.engine.model.specs.attention import Rope


def rotated_pairs(rope: Rope, head_size: int) -> int:
    return int(head_size * rope.partial_rotary_factor) // 2


def rope_table(rope: Rope, head_size: int, positions: int) -> Tensor:
    """Return [positions, 2 * pairs]: cosines, then sines. The angles are float32, as they were in training."""
    pairs = rotated_pairs(rope, head_size)
    table = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies(rope, head_size).repeat(2))
    table[:, :pairs].cos_()
    table[:, pairs:].sin_()
    if rope.rope_type == "yarn":
        table.mul_(rope.attention_factor or yarn_attention_factor(rope))
    return table


def query_scales(rope: Rope, beta: float, positions: int) -> Tensor:
    """Llama 4's attention temperature: one query factor per `original_max_position_embeddings` positions."""
    scale_count = math.ceil(positions / rope.original_max_position_embeddings)
    return 1 + beta * torch.arange(scale_count, dtype=torch.float32).log1p()


def frequencies(rope: Rope, head_size: int) -> Tensor:
    """Return [pairs]: the angle by which each pair turns from one position to the next."""
    pairs = rotated_pairs(rope, head_size)
    # The frequencies are spread over the rotated part of a head, but over the whole head in proportional RoPE.
    width = head_size if rope.rope_type == "proportional" else 2 * pairs
    unscaled: Tensor = 1 / rope.rope_theta ** (torch.arange(0, 2 * pairs, 2, dtype=torch.float32) / width)
    if rope.frequency_divisors:
        unscaled /= torch.tensor(rope.frequency_divisors)
    if rope.rope_type == "default":
        return unscaled
    # To stretch the context, frequencies are divided by a factor. Llama 3 and YaRN keep the high ones as they are, and
    # blend those in between. `kept_share` is at least 1 for a kept frequency, and at most 0 for a divided one.
    if rope.rope_type == "llama3":
        turns_in_context = rope.original_max_position_embeddings * unscaled / (2 * math.pi)
        kept_share = (turns_in_context - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    elif rope.rope_type == "yarn":
        kept_share = yarn_ramp(rope, pairs)
    else:
        kept_share = torch.zeros(pairs)
    return torch.lerp(unscaled / rope.factor, unscaled, kept_share.clamp(0, 1))


def yarn_ramp(rope: Rope, pairs: int) -> Tensor:
    """A ramp over the pairs: 1 where a pair turns `beta_fast` times in the original context, and 0 at `beta_slow`."""

    def pair_index_with_turns(turns: float) -> float:
        return pairs * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)

    ramp_start = pair_index_with_turns(rope.beta_fast)
    ramp_end = pair_index_with_turns(rope.beta_slow)
    if rope.truncate:
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, 2 * pairs - 1)
    length = ramp_end - ramp_start if ramp_end != ramp_start else 1e-3
    return 1 - (torch.arange(pairs) - ramp_start) / length


def yarn_attention_factor(rope: Rope) -> float:
    """YaRN scales queries and keys up, to keep attention as sharp in the longer context."""
    growth = 0.1 * math.log(max(1, rope.factor))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + rope.mscale * growth) / (1 + rope.mscale_all_dim * growth)
    return 1 + growth
