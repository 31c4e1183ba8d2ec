"""Adds each row's (token's) LoRA adapter to a projection, in two launches: "shrink" multiplies by A, and "expand" by B.

Shrinking has few outputs, so it is also split along its inputs (split-K), and expanding adds up the splits. A "part" is
one of the projections that are fused into one matrix. A tile is a group of rows with one adapter, and a slot is the
memory of one loaded adapter. A panel is `PANEL` outputs of A or B, which are stored together (see `kernels/lora.py`).
"""

import torch
import triton.language as tl

from chairlift.kernels import lora as layout
from chairlift.kernels.gpu.compiler import MAX_REGISTERS, cdiv, jit
from chairlift.kernels.interface import Rows
from chairlift.kernels.lora import Lora, LoraTiles

PANEL = tl.constexpr(layout.PANEL)
TILE_ROWS = tl.constexpr(layout.TILE_ROWS)
DEPTH = tl.constexpr(128)  # Inputs in one pass of the shrinking loop.
COLUMNS = tl.constexpr(128)  # Outputs that one expanding program computes.
MAX_SPLITS = 8
MAX_SPLIT_ROWS = 512  # With more rows, the tiles keep the GPU busy without split-K.


@jit
def _read_tile(tiles: tl.tensor) -> tl.tensor:
    """Returns the adapter slot of this program's tile, the indices of its rows, and a mask of the rows that exist."""
    tile = tiles + tl.program_id(0) * layout.TILE_WORDS
    index = tl.arange(0, TILE_ROWS)
    rows = tl.load(tile + layout.ROWS + index).to(tl.int64)
    return tl.load(tile + layout.SLOT).to(tl.int64), rows[:, None], (index < tl.load(tile + layout.ROW_COUNT))[:, None]


@jit
def _shrink_lora(
    tiles: tl.tensor,
    tile_count: tl.tensor,
    x: tl.tensor,
    shrink: tl.tensor,
    ranks: tl.tensor,
    low_rank: tl.tensor,
    X_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The grid is (tiles, the panels of all parts, splits). Writes A(x) to `low_rank`: [rows, splits, parts, rank]."""
    if tl.program_id(0) < tl.load(tile_count):
        slot, rows, present = _read_tile(tiles)
        first_rank = tl.program_id(1) * PANEL  # Among all parts' outputs of A, of which each part has MAX_RANK.
        split = tl.program_id(2)
        if first_rank % MAX_RANK < tl.load(ranks + slot * PARTS + first_rank // MAX_RANK):
            rank_in_panel = tl.arange(0, PANEL)[None, :]
            panel = shrink + (slot * PARTS * MAX_RANK + first_rank) * INPUTS + rank_in_panel
            sums = tl.zeros((TILE_ROWS, PANEL), tl.float32)
            for start in range(0, INPUTS, SPLITS * DEPTH):
                k = start + split * DEPTH + tl.arange(0, DEPTH)
                values = tl.load(x + rows * X_STRIDE + k[None, :], present & (k < INPUTS)[None, :], 0.0)
                weights = tl.load(panel + k[:, None] * PANEL, (k < INPUTS)[:, None], 0.0)
                sums = tl.dot(values, weights, sums, input_precision="ieee")
            tl.store(low_rank + (rows * SPLITS + split) * PARTS * MAX_RANK + first_rank + rank_in_panel, sums, present)


@jit
def _expand_lora(
    tiles: tl.tensor,
    tile_count: tl.tensor,
    low_rank: tl.tensor,
    expand: tl.tensor,
    ranks: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    PANELS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The grid is (tiles, parts, the columns of the widest part)."""
    if tl.program_id(0) < tl.load(tile_count):
        slot, rows, present = _read_tile(tiles)
        part = tl.program_id(1)
        part_entry = parts + part * layout.PART_WORDS
        width = tl.load(part_entry + layout.WIDTH)
        rank = tl.load(ranks + slot * PARTS + part)
        if rank > 0 and tl.program_id(2) * COLUMNS < width:
            column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
            panel = slot * PANELS + tl.load(part_entry + layout.FIRST_PANEL) + column // PANEL
            b_pointers = expand + panel * MAX_RANK * PANEL + column % PANEL
            sums = tl.zeros((TILE_ROWS, COLUMNS), tl.float32)
            for start in range(0, rank, PANEL):
                k = start + tl.arange(0, PANEL)
                values = tl.zeros((TILE_ROWS, PANEL), tl.float32)
                for split in tl.static_range(SPLITS):
                    split_pointers = low_rank + ((rows * SPLITS + split) * PARTS + part) * MAX_RANK
                    values += tl.load(split_pointers + k[None, :], present, 0.0)
                weights = tl.load(b_pointers + k[:, None] * PANEL, column < width, 0.0)
                sums = tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")
            out_pointers = out + rows * OUT_STRIDE + tl.load(part_entry + layout.FIRST_COLUMN) + column
            inside = present & (column < width)
            tl.store(out_pointers, tl.load(out_pointers, inside, 0.0).to(tl.float32) + sums, inside)


def add_lora(x: Rows, lora: Lora, tiles: LoraTiles, out: Rows) -> None:
    rows, inputs = x.data.shape
    _, panels, max_rank, _ = lora.expand.shape
    parts = len(lora.widths)
    splits = min(MAX_SPLITS, cdiv(inputs, DEPTH.value)) if rows <= MAX_SPLIT_ROWS else 1
    low_rank = torch.empty((rows, splits, parts, max_rank), dtype=torch.float32, device=x.data.device)
    shared_arguments = {
        "tiles": tiles.table,
        "tile_count": tiles.count,
        "ranks": lora.ranks,
        "low_rank": low_rank,
        "PARTS": parts,
        "MAX_RANK": max_rank,
        "SPLITS": splits,
        "maxnreg": MAX_REGISTERS,
    }
    _shrink_lora[tiles.max_tiles(rows), parts * max_rank // PANEL.value, splits](
        x=x.data, shrink=lora.shrink, X_STRIDE=x.data.stride(0), INPUTS=inputs, **shared_arguments
    )
    _expand_lora[tiles.max_tiles(rows), parts, cdiv(max(lora.widths), COLUMNS.value)](
        expand=lora.expand,
        parts=lora.parts,
        out=out.data,
        OUT_STRIDE=out.data.stride(0),
        PANELS=panels,
        num_stages=1,
        **shared_arguments,
    )
