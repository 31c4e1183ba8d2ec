"""Turns an image's file into the vision tower's inputs. This runs on a thread of its own, beside the steps.

A tile is a part of an image that the tower encodes as a whole. Several patches merge into one image token, and a
tile's patches are ordered so that each token's patches are adjacent.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.encoded import PromptImage
from chairlift.engine.images.preprocessing import Preprocessing
from chairlift.engine.images.tiles import decode_tiles
from chairlift.engine.model.specs.tower import COLOURS, TowerSpec

Coordinates = NDArray[np.int64]  # [patches]


class TileInputs(NamedTuple):
    pixels: NDArray[np.uint8]  # [patches, colours * patch size * patch size]
    # A patch's position embedding is a weighted sum of rows of the learned table. Both arrays are [patches, terms].
    position_rows: NDArray[np.int64]
    position_weights: NDArray[np.float32]
    rope_table: NDArray[np.float32]  # [patches, 2 * rotated pairs], as `Rotation.table`


def prepare_image(spec: TowerSpec, preprocessing: Preprocessing, image: PromptImage) -> list[TileInputs]:
    inputs = []
    for tile, pixels in zip(image.tiles, decode_tiles(preprocessing, image.file), strict=True):
        rows, columns = tile.rows * spec.merge_size, tile.columns * spec.merge_size  # These count patches.
        # SmolVLM's tile may be a few pixels larger than its patches. Its convolution leaves those pixels out.
        pixels = pixels[: rows * spec.patch_size, : columns * spec.patch_size]
        patches = pixels.reshape(rows, spec.patch_size, columns, spec.patch_size, COLOURS).transpose(0, 2, 4, 1, 3)
        y, x = patch_coordinates(tile.rows, tile.columns, spec.merge_size)
        position_rows, position_weights = position_terms(spec, y, x, rows, columns)
        inputs.append(
            TileInputs(
                pixels=patches[y, x].reshape(len(y), spec.patch_values),
                position_rows=position_rows,
                position_weights=position_weights.astype(np.float32),
                rope_table=rope_table(spec, y, x),
            )
        )
    return inputs


def patch_coordinates(token_rows: int, token_columns: int, merge_size: int) -> tuple[Coordinates, Coordinates]:
    """The row and the column of each patch in its tile."""
    token_y, token_x, y_in_token, x_in_token = np.indices((token_rows, token_columns, merge_size, merge_size))
    return (token_y * merge_size + y_in_token).ravel(), (token_x * merge_size + x_in_token).ravel()


def position_terms(
    spec: TowerSpec, y: Coordinates, x: Coordinates, rows: int, columns: int
) -> tuple[NDArray[np.int64], NDArray[np.floating]]:
    """`TileInputs.position_rows` and their weights, in a tile of this many rows and columns of patches."""
    if spec.positions == "interpolated":
        grid_side = math.isqrt(spec.position_rows)
        y_neighbours, y_weights = nearest_grid_lines(y, rows, grid_side)
        x_neighbours, x_weights = nearest_grid_lines(x, columns, grid_side)
        corners = y_neighbours[:, :, None] * grid_side + x_neighbours[:, None, :]
        return corners.reshape(-1, 4), (y_weights[:, :, None] * x_weights[:, None, :]).reshape(-1, 4)
    terms = {"by_patch": [y * columns + x], "by_axis": [x, spec.position_rows + y], "none": []}[spec.positions]
    table_rows = np.array(terms, np.int64).reshape(len(terms), len(y)).T.copy()
    return table_rows, np.ones(table_rows.shape)


def nearest_grid_lines(
    coordinates: Coordinates, length: int, side: int
) -> tuple[NDArray[np.int64], NDArray[np.floating]]:
    """Stretch a grid of `side` lines over `length` patches. Returns each patch's two lines, and their weights."""
    before, weight_of_after = np.divmod(coordinates * (side - 1) / max(1, length - 1), 1)
    lines = np.minimum(before[:, None] + [0, 1], side - 1).astype(np.int64)
    return lines, np.stack([1 - weight_of_after, weight_of_after], axis=1)


def rope_table(spec: TowerSpec, y: Coordinates, x: Coordinates) -> NDArray[np.float32]:
    """2-D RoPE: the first half of a head's element pairs rotate with a patch's y, and the second half with its x."""
    if not spec.rope_theta:
        return np.zeros((len(y), 0), np.float32)
    exponents = np.arange(0, spec.head_size, 4) / spec.head_size
    x_exponents = exponents + 2 / spec.head_size if spec.rope_layout == "staggered" else exponents
    angles = np.hstack([np.outer(y, spec.rope_theta**-exponents), np.outer(x, spec.rope_theta**-x_exponents)])
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
