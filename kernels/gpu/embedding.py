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
        # `token` is an index in the batch. The token table has a row of ids for each sequence.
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
def _copy_rows(
    x: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SCATTERS: tl.constexpr,
) -> None:
    """`index` gives the rows of `out` if SCATTERS, and otherwise the rows of `x`. A negative index copies nothing."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        indexed = tl.load(index + row).to(tl.int64)
        if indexed >= 0:
            column = own_columns()
            values = tl.load(x + (row if SCATTERS else indexed) * X_STRIDE + column, column < WIDTH)
            tl.store(out + (indexed if SCATTERS else row) * OUT_STRIDE + column, values, column < WIDTH)


def copy_rows(x: Tensor, index: Tensor, live: Tensor, out: Tensor, scatters: bool) -> None:
    width = out.shape[1]
    _copy_rows[len(x if scatters else out), cdiv(width, COLUMNS.value)](
        x=x,
        index=index,
        live=live,
        out=out,
        WIDTH=width,
        X_STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        SCATTERS=scatters,
    )


def gather(x: Rows, index: Tensor, out: Rows) -> None:
    copy_rows(x.data, index, out.live, out.data, scatters=False)


def scatter(x: Rows, index: Tensor, out: Tensor) -> None:
    copy_rows(x.data, index, x.live, out, scatters=True)
