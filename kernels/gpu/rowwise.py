"""Operations that take each row by itself. A program whose row is padding does nothing."""

import triton
import triton.language as tl
from torch import Tensor

from chairlift.kernels.gpu.compiler import MOST_REGISTERS, jit
from chairlift.kernels.gpu.formats import load_weights
from chairlift.kernels.gpu.tiles import power_of_two
from chairlift.kernels.interface import BLOCK_SIZE, Batch, Heads, Linear, Norm, Rotation, Rows

COLUMNS = 1024


@jit
def _embed(
    table: tl.tensor, scales: tl.tensor, GROUP: tl.constexpr,
    token_table: tl.tensor, table_stride: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    live: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0)
    if index < tl.load(live):
        token = tl.load(token_table + tl.load(rows + index).to(tl.int64) * table_stride + tl.load(positions + index))
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        values = load_weights(table, scales, token.to(tl.int64), column, column < WIDTH, WIDTH, GROUP)
        tl.store(out + index * WIDTH + column, values, column < WIDTH)


def embed(table: Linear, batch: Batch, out: Rows) -> None:
    rows, width = out.data.shape
    _embed[rows, triton.cdiv(width, COLUMNS)](
        table.weight, table.scales, table.group, batch.token_table, batch.token_table.stride(0), batch.rows,
        batch.positions, out.live, out.data, width, COLUMNS,
    )  # fmt: skip


@jit
def _gather(
    x: tl.tensor, index: tl.tensor, live: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(live):
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        values = tl.load(x + tl.load(index + row) * WIDTH + column, column < WIDTH)
        tl.store(out + row * WIDTH + column, values, column < WIDTH)


def gather(x: Rows, index: Tensor, out: Rows) -> None:
    rows, width = out.data.shape
    _gather[rows, triton.cdiv(width, COLUMNS)](x.data, index, out.live, out.data, width, COLUMNS)


@jit
def _add_norm(
    residual: tl.tensor, update: tl.tensor, total: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, live: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) < tl.load(live):
        column = tl.arange(0, PADDED)
        place, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
        x = tl.load(residual + place, inside, 0.0) + tl.load(update + place, inside, 0.0).to(tl.float32)
        tl.store(total + place, x, inside)
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
        tl.store(update + place, x * scale * tl.load(weight + column, inside), inside)


def add_norm(residual: Rows, update: Rows, total: Rows, norm: Norm) -> None:
    """total = residual + update; update = norm(total)"""
    rows, width = total.data.shape
    _add_norm[(rows,)](
        residual.data, update.data, total.data, norm.weight, norm.epsilon, total.live, width, power_of_two(width),
        num_warps=4 if width <= 2048 else 8, maxnreg=MOST_REGISTERS,
    )  # fmt: skip


@jit
def _gate(gate_up: tl.tensor, live: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        gate = tl.load(gate_up + row * 2 * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


def gate(gate_up: Tensor, out: Rows) -> None:
    """out = silu(the first half of each row) * its second half"""
    rows, width = out.data.shape
    _gate[rows, triton.cdiv(width, COLUMNS)](gate_up, out.live, out.data, width, COLUMNS)


@jit
def _rotate(
    source: tl.tensor, target: tl.tensor, inside: tl.tensor, angles: tl.tensor, norm: tl.tensor, epsilon: tl.tensor,
    HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """`source`, `target` and `inside` are [heads, 1]."""
    k = tl.arange(0, PADDED_HALF)[None, :]
    inside &= k < HALF
    first = tl.load(source + k, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF + k, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + epsilon)
        first *= scale * tl.load(norm + k, k < HALF, 0.0)
        second *= scale * tl.load(norm + HALF + k, k < HALF, 0.0)
    cos, sin = tl.load(angles + k, k < HALF, 0.0), tl.load(angles + HALF + k, k < HALF, 0.0)
    tl.debug_barrier()  # Small tiles are held by several warps at once, and all must read before one writes.
    tl.store(target + k, first * cos - second * sin, inside)
    tl.store(target + HALF + k, second * cos + first * sin, inside)


@jit
def _rotate_and_store(
    qkv: tl.tensor, table: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, epsilon: tl.tensor, rows: tl.tensor,
    positions: tl.tensor, block_table: tl.tensor, table_stride: tl.tensor, live: tl.tensor, cache: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, kv_head = tl.program_id(0), tl.program_id(1)
    if token < tl.load(live):
        position = tl.load(positions + token)
        block = tl.load(block_table + tl.load(rows + token).to(tl.int64) * table_stride + position // BLOCK)
        slot = cache + ((block.to(tl.int64) * KV_HEADS + kv_head) * 2 * BLOCK + position % BLOCK) * SIZE
        row, angles = qkv + token * (KV_HEADS * (GROUP + 2) * SIZE), table + position * SIZE

        member = tl.arange(0, PADDED_GROUP)[:, None]
        queries = row + (kv_head * GROUP + member) * SIZE
        _rotate(queries, queries, member < GROUP, angles, query_norm, epsilon, SIZE // 2, PADDED_SIZE // 2)
        key, one = row + (KV_HEADS * GROUP + kv_head) * SIZE, tl.zeros((1, 1), tl.int32)
        _rotate(key + one, slot + one, one == 0, angles, key_norm, epsilon, SIZE // 2, PADDED_SIZE // 2)
        k = tl.arange(0, PADDED_SIZE)
        tl.store(slot + BLOCK * SIZE + k, tl.load(key + KV_HEADS * SIZE + k, k < SIZE), k < SIZE)


def rotate_and_store(qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
    """The cache is [blocks, KV heads, 2, 32, size]: a block's keys, then its values."""
    query_norm, key_norm = rotation.query_norm, rotation.key_norm
    _rotate_and_store[len(qkv.data), heads.kv](
        qkv.data, rotation.table, query_norm and query_norm.weight, key_norm and key_norm.weight,
        key_norm.epsilon if key_norm else 0.0,
        batch.rows, batch.positions, batch.block_table, batch.block_table.stride(0), qkv.live, cache,
        heads.kv, heads.group, power_of_two(heads.group), heads.size, power_of_two(heads.size), BLOCK_SIZE,
        num_warps=1 if heads.group * heads.size <= 1024 else 4,
    )  # fmt: skip
