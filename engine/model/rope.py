"""The table of angles for rotary position embeddings."""

import math

import torch
from torch import Tensor

from chairlift.engine.model.config import Rope


def rotated_pairs(rope: Rope, head_size: int) -> int:
    return int(head_size * rope.partial_rotary_factor) // 2


def rope_table(rope: Rope, head_size: int, positions: int) -> Tensor:
    """[positions, 2 * pairs]: cosines, then sines. The angles are float32, as they were in training."""
    pairs, gain = rotated_pairs(rope, head_size), 1.0
    spread = head_size if rope.rope_type == "proportional" else 2 * pairs
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, 2 * pairs, 2, dtype=torch.float32) / spread)
    # Waves that turn often in the original context are kept, slow ones are stretched, and those between blend.
    kept = torch.zeros(pairs)
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    elif rope.rope_type == "yarn":
        kept, gain = yarn_ramp(rope, pairs), rope.attention_factor or yarn_gain(rope)
    if rope.rope_type != "default":
        frequencies = torch.lerp(frequencies / rope.factor, frequencies, kept.clamp(0, 1))
    table = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies.repeat(2))
    table[:, :pairs].cos_()
    table[:, pairs:].sin_()
    return table.mul_(gain)


def yarn_ramp(rope: Rope, pairs: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        return pairs * math.log(rope.original_max_position_embeddings / (2 * math.pi * times), rope.rope_theta)

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    first, last = (math.floor(first), math.ceil(last)) if rope.truncate else (first, last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - (torch.arange(pairs) - first) / ((last - first) or 1e-3)


def yarn_gain(rope: Rope) -> float:
    growth = 0.1 * math.log(max(1, rope.factor))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + rope.mscale * growth) / (1 + rope.mscale_all_dim * growth)
    return 1 + growth
