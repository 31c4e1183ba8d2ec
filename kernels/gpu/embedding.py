"""Looks up embeddings by token id, and activation rows by index. `live` points to the count of non-padding rows."""

import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import cdiv, jit
from chairlift.kernels.gpu.dequantize import Matrix, MatrixShape, load_weights
from chairlift.kernels.gpu.indexing import Table, row_of
from chairlift.kernels.gpu.rowwise import COLUMNS, own_columns
from chairlift.kernels.interface import Batch, Linear, Rows


@jit
def _embed(matrix: Matrix, token_table: Table, live: tl.tensor, out: tl.tensor, SHAPE: tl.constexpr) -> None:
    token = tl.program_id(0)
    if token < tl.load(live):
        token_id = tl.load(row_of(token_table, token) + tl.load(token_table.positions + token))
        output = tl.full((1,), token_id, tl.int64)  # The table is a `Linear` with one output for each token id.
        values = load_weights(matrix, output, tl.program_id(1) * COLUMNS, COLUMNS, SHAPE, tl.float32)
        column = own_columns()[None, :]
        tl.store(out + token * SHAPE.inputs + column, values, column < SHAPE.inputs)


def embed(table: Linear, batch: Batch, out: Rows) -> None:
    rows, width = out.data.shape
    _embed[rows, cdiv(width, COLUMNS.value)](
        matrix=Matrix.of(table),
        token_table=Table.of(batch.token_table, batch),
        live=out.live,
        out=out.data,
        SHAPE=MatrixShape.of(table),
    )
    if table.order is not None:  # The table's columns are stored permuted, so put them back in order.
        out.data.index_copy_(1, table.order.long(), out.data.clone())


@jit
def _gather(x: tl.tensor, index: tl.tensor, live: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0)
    if row < tl.load(live):
        column = own_columns()
        values = tl.load(x + tl.load(index + row) * WIDTH + column, column < WIDTH)
        tl.store(out + row * WIDTH + column, values, column < WIDTH)


def gather(x: Rows, index: Tensor, out: Rows) -> None:
    rows, width = out.data.shape
    _gather[rows, cdiv(width, COLUMNS.value)](x=x.data, index=index, live=out.live, out=out.data, WIDTH=width)
