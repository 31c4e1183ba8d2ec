"""Projections through cuBLAS. Unquantized weights take this path from two rows (tokens) on, quantized ones from 512.

The kernel of `matmul.py` multiplies a few rows at a time, and dequantizes the matrix again each time. For a long
prompt it is less work to dequantize the matrix once, into a temporary. There is room for that temporary, because the
KV cache is sized from the memory that is left after the largest step has been captured in a CUDA graph.
"""

import torch
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import cdiv, jit
from chairlift.kernels.gpu.dequantize import Matrix, MatrixShape, load_weights
from chairlift.kernels.gpu.rowwise import modulate
from chairlift.kernels.interface import Linear, Rows
from chairlift.kernels.weight_format import round_up

MIN_DEQUANTIZED_ROWS = 512  # With fewer rows, a quantized projection uses `matmul.py`.
MAX_DEQUANTIZED_BYTES = 128 << 20  # A larger matrix is dequantized and multiplied in slices of its outputs.
TILE_OUTPUTS = tl.constexpr(16)  # A slice has a multiple of this many outputs, which keeps cuBLAS's addresses aligned.
TILE_INPUTS = tl.constexpr(256)


@jit
def _dequantize(matrix: Matrix, first: tl.tensor, count: tl.tensor, out: tl.tensor, SHAPE: tl.constexpr) -> None:
    """Writes the weights of outputs [first, first + count) to `out`, as floats in the shape [count, inputs]."""
    output = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
    start = tl.program_id(0) * TILE_INPUTS
    weights = load_weights(
        matrix, first + tl.minimum(output, count - 1), start, TILE_INPUTS, SHAPE, out.dtype.element_ty
    )
    k = start + tl.arange(0, TILE_INPUTS)[None, :]
    tl.store(out + output[:, None] * SHAPE.inputs + k, weights, (output < count)[:, None] & (k < SHAPE.inputs))


def multiply_dense(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is not None and out.dtype == weight.dtype:
        torch.addmm(bias, x, weight.T, out=out)
    elif out.dtype == weight.dtype:
        torch.mm(x, weight.T, out=out)
    elif out.is_cpu:  # In Triton's interpreter. Only CUDA's `torch.mm` takes an `out_dtype`.
        torch.mm(x.float(), weight.T.float(), out=out)
    else:
        torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    if bias is not None and out.dtype != weight.dtype:
        out += bias


def multiply_dequantized(x: Tensor, linear: Linear, out: Tensor) -> None:
    """Dequantizes the matrix in slices of about equal size, which reuse one temporary, and multiplies each slice."""
    outputs = out.shape[1]
    tile_bytes = TILE_OUTPUTS.value * linear.inputs * x.itemsize
    slice_count = cdiv(outputs, max(1, MAX_DEQUANTIZED_BYTES // tile_bytes) * TILE_OUTPUTS.value)
    temporary = x.new_empty(round_up(cdiv(outputs, slice_count), TILE_OUTPUTS.value), linear.inputs)
    for first in range(0, outputs, len(temporary)):
        weight = temporary[: outputs - first]
        _dequantize[cdiv(linear.inputs, TILE_INPUTS.value), cdiv(len(weight), TILE_OUTPUTS.value)](
            matrix=Matrix.of(linear), first=first, count=len(weight), out=weight, SHAPE=MatrixShape.of(linear)
        )
        columns = slice(first, first + len(weight))
        multiply_dense(x, weight, None if linear.bias is None else linear.bias[columns], out[:, columns])


def project(x: Rows, linear: Linear, out: Rows) -> None:
    result = x.data.new_empty(len(x.data), 2 * linear.outputs) if linear.gate_activation else out.data
    if linear.scales is None:
        multiply_dense(x.data, linear.weight, linear.bias, result)
    else:
        multiply_dequantized(x.data, linear, result)
    if linear.gate_activation:
        gates, ups = result.chunk(2, dim=1)
        modulate(ups, by=gates, activation=linear.gate_activation, out=out)  # out = ups * activation(gates)
