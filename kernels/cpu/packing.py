"""Puts matrices into the layouts of `storage`, once, as they are loaded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chairlift.kernels.cpu.storage import FLOAT8_FACTOR, HALF, PLANES, STRIP
from chairlift.kernels.devices import untouched
from chairlift.kernels.interface import Linear, Matrix, split_scales

ARENA_BYTES = 1 << 26
# What one column holds at one place in a cache line. For bfloat16 and int8 that is a pair of inputs.
ELEMENTS = {
    torch.bfloat16: torch.int32, torch.float16: torch.int16, torch.float32: torch.int32,
    torch.int8: torch.int16, torch.float8_e4m3fn: torch.int8,
}  # fmt: skip


def pad_to(tensor: Tensor, rows: int, columns: int = 1) -> Tensor:
    """Pad a matrix with zeros, up to multiples of the two counts."""
    padding = (0, -tensor.shape[1] % columns, 0, -tensor.shape[0] % rows)
    return torch.nn.functional.pad(tensor, padding) if any(padding) else tensor


def join(parts: Sequence[Tensor], gated: int) -> Tensor:
    """Put [outputs, n] matrices into strip order. A gated strip holds 16 gates, then the 16 outputs that they gate."""
    if gated:
        halves = [torch.unflatten(pad_to(part, HALF), 0, (-1, HALF)) for part in parts]
        return torch.stack(halves, dim=1).flatten(0, 2)
    return pad_to(torch.cat(list(parts)) if len(parts) > 1 else parts[0], STRIP)


class Packer:
    """Weights lie end to end on huge pages, because every step streams through all of them."""

    def __init__(self) -> None:
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, matrices: Sequence[Matrix], biases: Sequence[Tensor], gated: int) -> Linear:
        values, scales, group = split_scales(matrices)
        dtype, inputs = values[0].dtype, values[0].shape[1]
        weight = join([part.view(torch.int8) if group else part for part in values], gated)
        weight = pad_to(weight, 1, group or 2 * PLANES // weight.itemsize).contiguous().view(ELEMENTS[dtype])
        # [strips, halves, columns, lines, planes / 2, elements] -> [planes, strips, lines, one cache line]
        pieces = weight.view(len(weight) // STRIP, 2, HALF, -1, PLANES // 2, 4 // weight.itemsize)
        packed = self._store(pieces.permute(4, 1, 0, 3, 5, 2)).flatten(4).flatten(0, 1).view(dtype)
        factors = None
        if group:
            joined = join(scales, gated).half() if dtype == torch.int8 else join(scales, gated).float() * FLOAT8_FACTOR
            factors = self._store(torch.unflatten(joined, 0, (-1, STRIP)).transpose(1, 2))  # [strips, groups, 32]
        bias = join([bias[:, None].float() for bias in biases], gated).clone() if biases else None
        outputs = len(values[0]) if gated else sum(map(len, values))
        return Linear(packed, bias, inputs, outputs, gated, factors, group)

    def _store(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes > len(self._arena):
            self._arena = untouched((max(tensor.nbytes, ARENA_BYTES),), torch.uint8, huge_pages=True)
        taken, self._arena = self._arena[: tensor.nbytes], self._arena[tensor.nbytes :]
        return taken.view(tensor.dtype).view(tensor.shape).copy_(tensor)
