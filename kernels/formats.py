"""Weight formats, and a matrix that carries its own. Quantizing and dequantizing in torch, for any device.

Kernels dequantize as they multiply, in `cpu/dequantize.py` and `gpu/dequantize.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["float", "bfloat", "int"]

# The sizes of quantization groups: the consecutive inputs of one output that share a scale.
LONGEST_GROUP = 128  # In a checkpoint. Every group there divides it.
SHORTEST_GROUP = 8  # That the kernels take. It divides every group.
INT8_GROUP = 32
FIXED_POINT_GROUP = 256

SMALLEST_INT8 = -128
LARGEST_INT8 = 127
ROWS_AT_ONCE = 4096  # Bounds the float32 copy that quantizing makes.
DTYPES: dict[tuple[Kind, int], torch.dtype] = {
    ("float", 32): torch.float32,
    ("float", 16): torch.float16,
    ("float", 8): torch.float8_e4m3fn,
    ("bfloat", 16): torch.bfloat16,
    ("int", 16): torch.int16,
    ("int", 8): torch.int8,
}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


@dataclass(frozen=True)
class WeightFormat:
    """A weight is a stored number, times the scale of its group of inputs if the format has groups."""

    kind: Kind
    bits: int
    group: int = 0  # Zero if there are no scales. A row's last group may be short.
    scale_dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, dtype: torch.dtype, group: int = 0) -> "WeightFormat":
        kind, bits = next(key for key, each in DTYPES.items() if each == dtype)
        return cls(kind, bits, group)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.kind, self.bits]

    @property
    def name(self) -> str:
        return f"{self.kind}{self.bits}"

    @property
    def bytes_per_weight(self) -> float:
        scale_bytes = self.scale_dtype.itemsize / self.group if self.group else 0
        return self.bits / 8 + scale_bytes


FLOAT32 = WeightFormat("float", 32)
FLOAT16 = WeightFormat("float", 16)
BFLOAT16 = WeightFormat("bfloat", 16)
INT8 = WeightFormat("int", 8, group=INT8_GROUP, scale_dtype=torch.float16)
FIXED_POINT = WeightFormat("int", 16, group=FIXED_POINT_GROUP)
"""How a CPU keeps 16-bit floats, if its fastest instruction takes 16-bit integers."""


@dataclass(frozen=True)
class Weight:
    """A matrix before a kernel set has packed it."""

    format: WeightFormat
    values: Tensor  # [outputs, inputs]
    scales: Tensor | None = None  # [outputs, groups]

    @classmethod
    def dense(cls, values: Tensor) -> "Weight":
        return cls(WeightFormat.of(values.dtype), values)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """Apply something that only moves rows or adds rows of zeros, to values and scales alike."""
        scales = None if self.scales is None else change(self.scales)
        return Weight(self.format, change(self._bits).view(self.format.dtype), scales)

    def rows(self, start: int, count: int) -> "Weight":
        """A range of the outputs. Those past the matrix's end are zeros."""
        return self.map_rows(lambda tensor: cut_columns(tensor.T, start, count).T)

    def columns(self, start: int, count: int) -> "Weight":
        """A range of the inputs. Those past the matrix's end are zeros.

        Groups shrink until the cut falls between them. If they would be too short, the result is float32.
        """
        values = cut_columns(self._bits, start, count).view(self.format.dtype)
        if self.scales is None:
            return Weight(self.format, values)
        keeps_every_input = start == 0 and count >= self.shape[1]
        group = self.format.group if keeps_every_input else math.gcd(self.format.group, start, count)
        if group % SHORTEST_GROUP:
            return self.convert(FLOAT32).columns(start, count)
        scales = cut_columns(self._scales_for(group), start // group, ceil_div(count, group))
        return Weight(replace(self.format, group=group), values, scales)

    def convert(self, to: WeightFormat) -> "Weight":
        """To a format without groups, to `INT8`, or to its own with smaller groups."""
        if to == self.format:
            return self
        if not to.group:
            return Weight(to, self.dequantize().to(to.dtype))
        if to == replace(self.format, group=to.group):
            return Weight(to, self.values, self._scales_for(to.group))
        starts = range(0, self.shape[0], ROWS_AT_ONCE)
        return concatenate([quantize_to_int8(self._rows_from(start).dequantize()) for start in starts])

    def dequantize(self) -> Tensor:
        if self.scales is None:
            return self.values
        return self.values.float() * self._scales_for(1)

    def to(self, device: torch.device) -> "Weight":
        return self.map_rows(lambda tensor: tensor.to(device))

    def _rows_from(self, start: int) -> "Weight":
        return self.map_rows(lambda tensor: tensor[start : start + ROWS_AT_ONCE])

    def _scales_for(self, group: int) -> Tensor:
        """The scales, repeated for groups of this smaller size."""
        assert self.scales is not None
        return self.scales.repeat_interleave(self.format.group // group, 1)[:, : ceil_div(self.shape[1], group)]

    @property
    def _bits(self) -> Tensor:
        """The values, with FP8 seen as int8, because torch cannot index, pad or join FP8 tensors."""
        return self.values.view(torch.int8) if self.format.bits == 8 else self.values


def cut_columns(tensor: Tensor, start: int, count: int) -> Tensor:
    """Those past the tensor's end are zeros."""
    part = tensor[:, start : start + count]
    return part if part.shape[1] == count else torch.nn.functional.pad(part, (0, count - part.shape[1]))


def common_format(weights: Sequence[Weight]) -> WeightFormat:
    """The format in which these can be joined. Quantized ones are dequantized if the formats differ."""
    formats = {weight.format for weight in weights}
    only_groups_differ = len({replace(each, group=0) for each in formats}) == 1
    if only_groups_differ:
        return replace(weights[0].format, group=math.gcd(*(each.group for each in formats)))
    dense = {each for each in formats if not each.group}
    return dense.pop() if len(dense) == 1 else FLOAT32


def concatenate(weights: Sequence[Weight]) -> Weight:
    """One matrix with the rows of all."""
    shared = common_format(weights)
    parts = [weight.convert(shared) for weight in weights]
    scales = [part.scales for part in parts if part.scales is not None]
    values = torch.cat([part._bits for part in parts]).view(shared.dtype)
    return Weight(shared, values, torch.cat(scales) if scales else None)


def quantize_to_int8(matrix: Tensor) -> Weight:
    """Each group's largest magnitude becomes -128, whatever its sign, so that no level goes unused.

    The CPU's packer has a faster twin, `weights_to_int8`, which must give the same bits.
    """
    outputs, inputs = matrix.shape
    groups = torch.nn.functional.pad(matrix.float(), (0, -inputs % INT8.group)).reshape(outputs, -1, INT8.group)
    low = groups.amin(-1)
    high = groups.amax(-1)
    extremes = torch.where(high > -low, high, low)
    scales = (extremes / SMALLEST_INT8).to(INT8.scale_dtype)
    levels = (groups / scales[..., None]).nan_to_num_(0)  # A group of zeros has a scale of zero.
    values = levels.round_().clamp_(SMALLEST_INT8, LARGEST_INT8).to(torch.int8)
    return Weight(INT8, values.flatten(1)[:, :inputs], scales)
