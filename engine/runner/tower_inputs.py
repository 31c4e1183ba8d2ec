"""Turns an image's file into the vision tower's inputs. This runs on a thread of its own, beside the steps.

A tile's patches are in the order of the image tokens that they make, so that a token's patches are adjacent.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.encoded import PromptImage
from chairlift.engine.images.preprocessing import Preprocessing
from chairlift.engine.images.tiles import decode_tiles
from chairlift.engine.model.specs.tower import COLOURS, TowerSpec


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
        patches = pixels.reshape(rows, spec.patch_size, columns, spec.patch_size, COLOURS).transpose(0, 2, 4, 1, 3)
        y, x = patch_coordinates(tile.rows, tile.columns, spec.merge_size)
        position_rows = (y * columns + x)[:, None]
        inputs.append(
            TileInputs(
                pixels=patches[y, x].reshape(len(y), spec.patch_values),
                position_rows=position_rows,
                position_weights=np.ones(position_rows.shape, np.float32),
                rope_table=np.zeros((len(y), 0), np.float32),
            )
        )
    return inputs


def patch_coordinates(token_rows: int, token_columns: int, merge_size: int) -> tuple[NDArray[np.int64], ...]:
    """The row and the column of each patch in its tile."""
    token_y, token_x, y_in_token, x_in_token = np.indices((token_rows, token_columns, merge_size, merge_size))
    return (token_y * merge_size + y_in_token).ravel(), (token_x * merge_size + x_in_token).ravel()
