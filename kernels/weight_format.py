"""Describes how weights are stored. A format is a `WeightFormat` object, from which the kernels are generated.

Every quantized format is a case of

    weight = (level - zero point) * scale + minimum

The level is the number before scaling: the stored number, or what a code (see `WeightFormat`) stands for. The zero
point, scale and minimum are the coefficients of a quantization group: one output's weights for consecutive inputs.
Scales and minimums may be quantized too. Each is then multiplied by a factor for its super-group of 256 inputs.

Kernels dequantize as they multiply, in `cpu/dequantize.py` and `gpu/dequantize.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

Kind = Literal["float", "bfloat", "int", "uint", "table"]
Offset = Literal["none", "zero_point", "minimum"]

# The sizes of quantization groups, in inputs.
LONGEST_GROUP = 128  # A group's size must divide this. A checkpoint's longer groups are split, repeating the scale.
SHORTEST_GROUP = 8  # The kernels need every group to be a multiple of this size.
SHORTEST_INTEGER_GROUP = 16  # The groups of an integer format must be a multiple of this size.
FIXED_POINT_GROUP = 256  # For the format `FIXED_POINT`, below.
SUPER_GROUP = 256

LARGEST_INT8 = 127
DTYPES: dict[tuple[Kind, int], torch.dtype] = {
    ("float", 32): torch.float32,
    ("float", 16): torch.float16,
    ("float", 8): torch.float8_e4m3fn,
    ("bfloat", 16): torch.bfloat16,
    ("int", 16): torch.int16,
    ("int", 8): torch.int8,
}
FLOAT4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the values of FP4 (E2M1), which makes them integers. MXFP4's and NVFP4's scales are halved to match."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


class Coefficient(NamedTuple):
    """A scale, zero point or minimum: how many consecutive inputs share one, and its type."""

    inputs: int
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightFormat:
    """A stored number of 8 bits or more is its own level. A number of 2 to 6 bits is a code: an index into `levels`."""

    kind: Kind  # "uint" is only for codes, and "table" is only for codes of up to 4 bits.
    bits: int
    group: int = 0  # The inputs in a quantization group, or zero without scales. A row's last group may be shorter.
    scale_dtype: torch.dtype = torch.float32  # Any of `DTYPES`. Minimums have this type too.
    offset: Offset = "none"  # What a group has besides its scale.
    # The type of the super-groups' factors, or None without super-groups. With them, a group has at most 32 inputs.
    super_dtype: torch.dtype | None = None
    table: tuple[int, ...] = ()  # The level of each code, for the kind "table". Each level fits an int8.

    @classmethod
    def of(cls, dtype: torch.dtype, group: int = 0) -> "WeightFormat":
        kind, bits = next(key for key, each in DTYPES.items() if each == dtype)
        return cls(kind, bits, group)

    @property
    def is_integer(self) -> bool:
        return self.kind not in ("float", "bfloat")

    @property
    def is_coded(self) -> bool:
        return self.bits < 8

    @property
    def has_six_bit_coefficients(self) -> bool:
        """Whether the format is like Q4_K and Q5_K. The scales and minimums of such a format must be from 0 to 63."""
        return self.super_dtype is not None and self.offset == "minimum" and self.group == 32

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.is_coded else DTYPES[self.kind, self.bits]

    @property
    def name(self) -> str:
        return f"{self.kind}{self.bits}"

    @property
    def levels(self) -> Sequence[int]:
        """The levels of an integer format, in the order of their codes. Without a table, code zero is the lowest."""
        lowest = -(2 ** (self.bits - 1)) if self.kind == "int" else 0
        return self.table or range(lowest, lowest + 2**self.bits)

    @property
    def coefficients(self) -> dict[str, Coefficient]:
        """The tensors that a weight has besides its values."""
        by_name = {}
        if self.group:
            by_name["scales"] = Coefficient(self.group, self.scale_dtype)
        if self.offset == "zero_point":
            by_name["zero_points"] = Coefficient(self.group, torch.int8)
        if self.offset == "minimum":
            by_name["minimums"] = Coefficient(self.group, self.scale_dtype)
        if self.super_dtype:
            by_name["super_scales"] = Coefficient(SUPER_GROUP, self.super_dtype)
        if self.super_dtype and self.offset == "minimum":
            by_name["super_minimums"] = Coefficient(SUPER_GROUP, self.super_dtype)
        return by_name

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + sum(each.dtype.itemsize / each.inputs for each in self.coefficients.values())


FLOAT32 = WeightFormat("float", 32)
FLOAT16 = WeightFormat("float", 16)
BFLOAT16 = WeightFormat("bfloat", 16)
INT8 = WeightFormat("int", 8, group=32, scale_dtype=torch.float16)
INT6 = WeightFormat("int", 6, group=16, scale_dtype=torch.float16)
INT5 = WeightFormat("int", 5, group=32, scale_dtype=torch.float16)
INT4 = WeightFormat("int", 4, group=32, scale_dtype=torch.float16)
FIXED_POINT = WeightFormat("int", 16, group=FIXED_POINT_GROUP)
"""The format to which a CPU converts 16-bit float weights, if its fastest instruction takes 16-bit integers."""
