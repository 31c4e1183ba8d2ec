"""Tile sizes (Triton block sizes) that measured fastest on one GPU model. They override the defaults in `tiles.py`.

`bin/gpu-check --sweep` writes a table as a JSON file. It maps a kernel's name and shapes to the tile sizes to use.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias, TypeVar

import msgspec
import torch
from msgspec import structs

from chairlift.kernels.gpu.compiler import next_power_of_2
from chairlift.kernels.gpu.dequantize import MatrixShape
from chairlift.kernels.gpu.kv_cache import padded_size
from chairlift.kernels.gpu.tiles import (
    SMALLEST_DOT,
    AttentionTiles,
    Chip,
    ProductTiles,
    ProjectionTiles,
    Tunable,
    decode_tiles,
    prefill_tiles,
    product_tiles,
    projection_tiles,
)
from chairlift.kernels.interface import Heads, Linear
from chairlift.kernels.weight_format import WeightFormat

TABLES_FOLDER = Path(__file__).with_name("tile_tables")
TILES_BY_KERNEL: dict[str, type[Tunable]] = {  # A table's keys each begin with one of these kernel names.
    "prefill": AttentionTiles,
    "decode": AttentionTiles,
    "product": ProjectionTiles,  # A linear layer's matrix multiplication.
    "experts": ProductTiles,
}

TileTable: TypeAlias = Mapping[str, Tunable]
T = TypeVar("T", bound=Tunable)


class DamagedTileTable(Exception):
    """The table's file cannot be used. The message is written for the user."""


def table_path(chip: Chip) -> Path:
    """Where the kernels look for this chip's table."""
    return TABLES_FOLDER / f"sm{chip.capability}-{chip.multiprocessors}.json"


def save_table(table: TileTable, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.format(msgspec.json.encode(dict(sorted(table.items())))) + b"\n")


def load_table(path: Path) -> TileTable:
    """A file that does not exist is an empty table."""
    if not path.exists():
        return {}
    try:
        entries = msgspec.json.decode(path.read_bytes(), type=dict[str, object])
        return {key: read_entry(key, entry) for key, entry in entries.items()}
    except (ValueError, msgspec.DecodeError) as error:  # In msgspec 0.19, DecodeError is not a ValueError.
        advice = "Delete it to use the default tiles, or write it again with bin/gpu-check --sweep."
        raise DamagedTileTable(f"The table of GPU tiles {path} is damaged: {error}. {advice}") from None


def read_entry(key: str, entry: object) -> Tunable:
    kernel = key.partition(" ")[0]
    if kernel not in TILES_BY_KERNEL:
        raise ValueError(f"the key {key!r} does not begin with one of {', '.join(TILES_BY_KERNEL)}")
    try:
        return msgspec.convert(entry, TILES_BY_KERNEL[kernel])
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}, in the entry {key!r}") from None


@dataclass
class TileChooser:
    """Gives each launch the tiles that the table lists for it, or else the default tiles of `tiles.py`."""

    chip: Chip
    dtype: torch.dtype
    float8_cache: bool
    table: TileTable
    # The tiles of every launch so far, by key. A sweep reads this to learn which keys to tune.
    chosen: dict[str, Tunable] = field(default_factory=dict)

    def prefill(self, heads: Heads) -> AttentionTiles:
        default = prefill_tiles(self.chip, padded_size(heads), self.dtype, self.float8_cache)
        return self._for_attention("prefill", heads, default)

    def decode(self, heads: Heads, has_prompts: bool) -> AttentionTiles:
        default = decode_tiles(self.chip, padded_size(heads), heads.group, self.dtype, has_prompts)
        return self._for_attention("decode with-prompts" if has_prompts else "decode", heads, default)

    def product(self, rows: int, linear: Linear) -> ProjectionTiles:
        return self._for_product("product", rows, linear, projection_tiles(rows, linear, self.chip))

    def experts(self, mean_rows: int, linear: Linear) -> ProductTiles:
        """`mean_rows` is how many rows an expert gets on average."""
        return self._for_product("experts", mean_rows, linear, product_tiles(mean_rows, linear, self.chip))

    def _for_attention(self, kernel: str, heads: Heads, default: AttentionTiles) -> AttentionTiles:
        """Enlarges the table's tile if necessary, because a tile must hold all the query heads that share a KV head."""
        cache = "float8" if self.float8_cache else WeightFormat.of(self.dtype).name
        tiles = self._choose(f"{kernel} head={heads.size} group={heads.group} cache={cache}", default)
        return structs.replace(tiles, queries=max(tiles.queries, next_power_of_2(heads.group)))

    def _for_product(self, kernel: str, rows: int, linear: Linear, default: T) -> T:
        """The key rounds `rows` up to a power of two, so one entry serves a range of row counts."""
        shape = MatrixShape.of(linear)
        # Formats that look weights up in a list of values are keyed by how the kernel decodes them, such as "float4".
        weights = shape.levels if linear.format.table else linear.format.name
        features = {"minimums": shape.has_minimums, "gated": linear.gate_activation, "bias": linear.bias is not None}
        words = [
            f"{kernel} rows={max(SMALLEST_DOT, next_power_of_2(rows))} inputs={linear.inputs} outputs={linear.outputs}",
            f"weights={weights} group={shape.group}",
            *(name for name, is_present in features.items() if is_present),
        ]
        return self._choose(" ".join(words), default)

    def _choose(self, launch: str, default: T) -> T:
        key = f"{launch} dtype={WeightFormat.of(self.dtype).name}"
        tiles = self.table.get(key, default)
        assert isinstance(tiles, type(default))
        self.chosen[key] = tiles
        return tiles
