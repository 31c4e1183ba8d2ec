"""The projections that take more than one matrix multiplication. `ForwardContext.project` runs every kind."""

from collections.abc import Sequence
from dataclasses import dataclass

from chairlift.kernels.interface import Linear
from chairlift.kernels.lora import Lora, LoraTiles


@dataclass(frozen=True)
class SplitLinear:
    """Matrices that read one input and write adjacent columns. They are not joined, because their formats differ."""

    parts: Sequence[Linear]
    inputs: int
    outputs: int


@dataclass(frozen=True)
class AdaptedLinear:
    """A projection plus its LoRA adapters' outputs. A tile is a group of a step's tokens that use the same adapter."""

    linear: Linear | SplitLinear
    lora: Lora
    token_tiles: LoraTiles
    sample_tiles: LoraTiles  # Used instead, once the forward pass has kept only the tokens that need logits.
    inputs: int
    outputs: int


@dataclass(frozen=True)
class UnfusedGate:
    """activation(gate(x)) * up(x), as two projections. Used if their weight formats differ, or they have adapters."""

    gate: "AnyLinear"
    up: "AnyLinear"
    activation: int
    inputs: int
    outputs: int


AnyLinear = Linear | SplitLinear | AdaptedLinear | UnfusedGate
