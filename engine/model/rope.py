"""The table of angles for rotary position embeddings."""

import math

import torch
from torch import Tensor

from chairlift.engine.model.config import Rope


def rope_table(rope: Rope, head_size: int, positions: int) -> Tensor:
    """[positions, head size]: cosines, then sines. The angles are float32, as they were in training."""
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    if rope.rope_type == "linear":
        frequencies = frequencies / rope.factor
    elif rope.rope_type == "llama3":
        # Waves that turn often in the original context are kept, slow ones are stretched, and those between blend.
        turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / rope.factor)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
