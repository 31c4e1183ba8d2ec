"""The projections that take more than one matrix product. `ForwardContext.project` runs every kind."""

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
    """A projection plus the products of the LoRA adapters. The tiles group a step's rows by their adapter's slot."""

    linear: Linear | SplitLinear
    lora: Lora
    token_tiles: LoraTiles
    sample_tiles: LoraTiles  # These replace `token_tiles` after `ForwardContext.keep_sampled_rows`.
    inputs: int
    outputs: int


@dataclass(frozen=True)
class UnfusedGate:
    """activation(gate(x)) * up(x), for two matrices that differ in format or that adapters add to."""

    gate: "AnyLinear"
    up: "AnyLinear"
    activation: int
    inputs: int
    outputs: int


AnyLinear = Linear | SplitLinear | AdaptedLinear | UnfusedGate
