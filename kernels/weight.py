"""A matrix that carries its own format, with the torch code that cuts, joins and dequantizes it on any device.

Rows are "outputs" and columns are "inputs". A "group" is the consecutive inputs that share a scale, and `format.group`
is its size, or zero without scales. A "super-group" shares a factor for its groups' scales, as in GGUF's K-quants.
A "level" is a weight before scaling. A coded format stores each weight as an index into `format.levels`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from chairlift.kernels.bit_packing import BitPacking
from chairlift.kernels.weight_format import (
    FLOAT32,
    SHORTEST_GROUP,
    SHORTEST_INTEGER_GROUP,
    SUPER_GROUP,
    Offset,
    WeightFormat,
    ceil_div,
)

ROWS_AT_ONCE = 4096  # Quantizing makes a float32 copy, so it takes only this many rows at a time.


@dataclass(frozen=True)
class Weight:
    """A matrix before it is packed for a device's kernels. Its tensors may be views of a file, with any strides."""

    format: WeightFormat
    values: Tensor  # [outputs, inputs] of the format's dtype, or with a `packing`, [outputs, bytes] of uint8.
    # The next five fields are the coefficients, each [outputs, groups or super-groups].
    # Only those that `format.coefficients` lists are set.
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    minimums: Tensor | None = None
    super_scales: Tensor | None = None
    super_minimums: Tensor | None = None
    packing: BitPacking | None = None
    order: Tensor | None = None  # GPTQ's act-order, [inputs] int32: column i multiplies input order[i].

    @classmethod
    def dense(cls, values: Tensor) -> "Weight":
        return cls(WeightFormat.of(values.dtype), values)

    @property
    def shape(self) -> torch.Size:
        if not self.packing:
            return self.values.shape
        outputs, row_bytes = self.values.shape
        return torch.Size([outputs, row_bytes // self.packing.block_bytes * self.packing.block_inputs])

    @property
    def coefficients(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.format.coefficients}

    def with_coefficients(self, to: WeightFormat, coefficients: dict[str, Any]) -> "Weight":
        """The same values in the format `to`, with all coefficients replaced by the given ones."""
        return Weight(to, self.values, packing=self.packing, order=self.order, **coefficients)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """Apply `change` to the values and to each coefficient. It may only move rows or add rows of zeros."""
        coefficients = {name: change(movable(each)).view(each.dtype) for name, each in self.coefficients.items()}
        values = change(movable(self.values)).view(self.values.dtype)
        return replace(self, values=values).with_coefficients(self.format, coefficients)

    def rows(self, start: int, count: int) -> "Weight":
        """A range of the outputs. Outputs past the matrix's end are zeros."""
        return self.map_rows(lambda tensor: cut_columns(tensor.T, start, count).T)

    def columns(self, start: int, count: int) -> "Weight":
        """A range of the inputs. Inputs past the matrix's end are zeros.

        The group size is reduced until both ends of the range are group boundaries. The result is dequantized to
        float32 if the groups would become too short, or if the matrix has an `order`, which scatters its groups.
        """
        if (start, count) == (0, self.shape[1]):
            return self
        if not self.format.group:
            return Weight(self.format, cut_columns(self.values, start, count))
        keeps_every_input = start == 0 and count > self.shape[1]
        # If a stored zero does not mean a weight of zero, the padding needs groups of its own, with scales of zero.
        pads_a_group = start + count > self.shape[1] and (self.format.is_coded or self.format.offset != "none")
        group = self.format.group if keeps_every_input else math.gcd(self.format.group, start, count)
        group = math.gcd(group, self.shape[1]) if pads_a_group else group
        if self.order is not None or group % (SHORTEST_INTEGER_GROUP if self.format.is_integer else SHORTEST_GROUP):
            return self.convert(FLOAT32).columns(start, count)
        regrouped = (self.without_super_groups() if start % SUPER_GROUP else self)._with_group(group)
        coefficients = {
            name: cut_columns(regrouped.coefficients[name], start // each.inputs, ceil_div(count, each.inputs))
            for name, each in regrouped.format.coefficients.items()
        }
        return regrouped._cut_values(start, count).with_coefficients(regrouped.format, coefficients)

    def convert(self, to: WeightFormat) -> "Weight":
        """The matrix in the format `to`. If both formats have groups, `to` must come from `common_format`."""
        if to == self.format:
            return self
        if not to.group:
            return Weight(to, self.dequantize().to(to.dtype))
        if not self.format.group:
            return concatenate([quantize(rows, to) for rows in torch.split(self.values, ROWS_AT_ONCE)])
        if to == replace(self.format, group=to.group):
            return self._with_group(to.group)
        return self._as_int8(to.offset)._with_group(to.group)

    def dequantize(self) -> Tensor:
        """The plain matrix, with any `order` undone. It is float32 if the format has scales."""
        if not self.format.group:
            return self.values
        coefficients_per_input = self.without_super_groups()._with_group(1).coefficients
        matrix = self._levels().float()
        if self.format.offset == "zero_point":
            matrix -= coefficients_per_input["zero_points"]
        matrix *= coefficients_per_input["scales"].float()
        if self.format.offset == "minimum":
            matrix += coefficients_per_input["minimums"].float()
        return matrix if self.order is None else matrix[:, self.order.argsort()]

    def unpacked(self) -> "Weight":
        """The same weights, with one number in each element of `values`."""
        if not self.packing:
            return self
        return replace(self, values=self.packing.unpack(self.values).view(self.format.dtype), packing=None)

    def without_super_groups(self) -> "Weight":
        """The same weights, with scales and minimums of float32."""
        if not self.format.super_dtype:
            return self
        plain_format = replace(self.format, scale_dtype=torch.float32, super_dtype=None)
        coefficients = {name: self.coefficients[name] for name in plain_format.coefficients}
        for name in coefficients.keys() - {"zero_points"}:
            factors = self._repeated(f"super_{name}", SUPER_GROUP, self.format.group)
            coefficients[name] = coefficients[name].float() * factors.float()
        return self.with_coefficients(plain_format, coefficients)

    def to(self, device: torch.device) -> "Weight":
        order = None if self.order is None else self.order.to(device)
        return replace(self.map_rows(lambda tensor: tensor.to(device)), order=order)

    def _levels(self) -> Tensor:
        numbers = self.unpacked().values
        if not self.format.is_coded:
            return numbers
        return torch.tensor(self.format.levels, dtype=torch.int8, device=numbers.device)[numbers.int()]

    def _as_int8(self, offset: Offset) -> "Weight":
        """The same weights as int8, with float32 scales. If `offset` is "minimum", zero points become minimums."""
        coefficients = self.without_super_groups().coefficients
        scales = coefficients["scales"].float()
        minimums = None
        if offset == "minimum":
            minimums = coefficients.get("minimums", 0) - coefficients.get("zero_points", 0) * scales
        int8_format = WeightFormat("int", 8, self.format.group, offset=offset)
        return Weight(int8_format, self._levels(), scales, minimums=minimums, order=self.order)

    def _cut_values(self, start: int, count: int) -> "Weight":
        packing = self.packing
        if not packing or start % packing.block_inputs or count % packing.block_inputs:
            return replace(self, values=cut_columns(self.unpacked().values, start, count), packing=None)
        first_byte = start // packing.block_inputs * packing.block_bytes
        byte_count = count // packing.block_inputs * packing.block_bytes
        return replace(self, values=cut_columns(self.values, first_byte, byte_count))

    def _with_group(self, group: int) -> "Weight":
        """The same weights, in groups of this smaller size."""
        if group == self.format.group:
            return self
        to = replace(self.format, group=group)
        coefficients = {
            name: self._repeated(name, each.inputs, to.coefficients[name].inputs)
            for name, each in self.format.coefficients.items()
        }
        return self.with_coefficients(to, coefficients)

    def _repeated(self, name: str, inputs: int, fewer_inputs: int) -> Tensor:
        """Repeat each entry of a coefficient, so that it covers `fewer_inputs` inputs instead of `inputs`."""
        tensor = self.coefficients[name]
        repeated = movable(tensor).repeat_interleave(inputs // fewer_inputs, 1)
        return repeated[:, : ceil_div(self.shape[1], fewer_inputs)].view(tensor.dtype)


def movable(tensor: Tensor) -> Tensor:
    """View an FP8 tensor as int8, because torch cannot index, pad or join FP8 tensors."""
    return tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor


def cut_columns(tensor: Tensor, start: int, count: int) -> Tensor:
    """A range of a matrix's columns. Columns past its end are zeros."""
    part = tensor[:, start : start + count]
    if part.shape[1] == count:
        return part
    return torch.nn.functional.pad(movable(part), (0, count - part.shape[1])).view(tensor.dtype)


def join_rows(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([movable(tensor) for tensor in tensors]).view(tensors[0].dtype)


def same_order(first: Weight, second: Weight) -> bool:
    if first.order is None or second.order is None:
        return first.order is second.order
    return torch.equal(first.order, second.order)


def are_alike(first: Weight, second: Weight) -> bool:
    """Whether two weights can be joined without widening any number. Only their group sizes may differ."""
    return replace(first.format, group=0) == replace(second.format, group=0) and same_order(first, second)


def common_format(weights: Sequence[Weight]) -> WeightFormat:
    """The format in which the weights can be joined. Different integer formats become int8, which is exact."""
    first = weights[0]
    formats = {weight.format for weight in weights}
    group = math.gcd(*(each.group for each in formats))
    if all(are_alike(first, weight) for weight in weights):
        return replace(first.format, group=group)
    if all(weight.format.is_integer and same_order(first, weight) for weight in weights):
        has_offsets = any(each.offset != "none" for each in formats)
        return WeightFormat("int", 8, group, offset="minimum" if has_offsets else "none")
    dense_formats = {each for each in formats if not each.group}
    return dense_formats.pop() if len(dense_formats) == 1 else FLOAT32


def unify(weights: Sequence[Weight]) -> list[Weight]:
    """The same matrices with one format, one packing and one order."""
    shared_format = common_format(weights)
    parts = [weight.convert(shared_format) for weight in weights]
    return parts if len({part.packing for part in parts}) == 1 else [part.unpacked() for part in parts]


def concatenate(weights: Sequence[Weight]) -> Weight:
    """One matrix with the rows of all the given matrices."""
    parts = unify(weights)
    coefficients = {name: join_rows([part.coefficients[name] for part in parts]) for name in parts[0].coefficients}
    values = join_rows([part.values for part in parts])
    return replace(parts[0], values=values).with_coefficients(parts[0].format, coefficients)


def quantize(matrix: Tensor, to: WeightFormat) -> Weight:
    """Round each group with a scale, possibly negative, that maps its value of largest magnitude to the lowest level.

    That level, such as -8 for int4, has no positive twin, and would otherwise go unused in half of the groups.
    `round_weights` in `cpu/quantize_weights.py` is a faster version, which must give the same bits.
    """
    outputs, inputs = matrix.shape
    lowest = to.levels[0]
    groups = torch.nn.functional.pad(matrix.float(), (0, -inputs % to.group)).reshape(outputs, -1, to.group)
    low = groups.amin(-1)
    high = groups.amax(-1)
    extremes = torch.where(high > -low, high, low)
    scales = (extremes / lowest).to(to.scale_dtype)
    levels = (groups / scales[..., None]).nan_to_num_(0)  # A group of zeros has a scale of zero.
    levels = levels.round_().clamp_(lowest, to.levels[-1])
    values = (levels - lowest if to.is_coded else levels).to(to.dtype)
    return Weight(to, values.flatten(1)[:, :inputs], scales)
