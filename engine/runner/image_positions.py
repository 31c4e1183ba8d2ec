"""The positions of tokens in a prompt with images, for the families that do not treat an image's tokens like text.

In these model families an image is a single `Tile`: it is not cut up, and its tokens are adjacent in the prompt.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.encoded import Tile
from chairlift.engine.messages import Capacity
from chairlift.engine.model.layers.attention import Attention
from chairlift.engine.model.model import Model
from chairlift.engine.runner.flat_batch import FlatBatch
from chairlift.engine.runner.packed_inputs import upload
from chairlift.kernels.devices import Device
from chairlift.kernels.interface import Batch

TIME, HEIGHT, WIDTH = range(3)  # The axes of M-RoPE.


class Chunk(NamedTuple):
    """The part of one sequence's prompt that a step computes."""

    tiles: Sequence[Tile]  # All images of the prompt, in order.
    tokens: NDArray[np.intp]  # The index of each of the chunk's tokens in the batch.
    positions: NDArray[np.integer]  # The index of each of the chunk's tokens in its sequence.

    def overlap(self, tile: Tile) -> tuple[NDArray[np.intp], NDArray[np.integer]]:
        """The chunk's tokens that belong to the image: their indices in the batch, and their indices in the image."""
        index_in_image = self.positions - tile.start
        is_inside = (index_in_image >= 0) & (index_in_image < tile.tokens)
        return self.tokens[is_inside], index_in_image[is_inside]


class ImagePositions:
    """Base class for a decoder input that has a position for each token: its index in its sequence, plus an offset.

    The offset is added on the device, because only the device knows a sequence's length while drafts are unverified.
    """

    def __init__(self, device: Device, flat_batch: FlatBatch, capacity: Capacity) -> None:
        self._device = device
        self._flat_batch = flat_batch
        self._indices_in_sequence = flat_batch.batch(capacity.max_num_batched_tokens, has_prompts=True).positions
        self._positions = torch.zeros_like(self._indices_in_sequence)
        self._tiles_by_row: dict[int, Sequence[Tile]] = {}

    def batch(self, tokens: int, has_prompts: bool) -> Batch:
        """`FlatBatch.batch`, with this input added."""
        raise NotImplementedError

    def set_images(self, row: int, tiles: Sequence[Tile]) -> None:
        """Call this for every sequence that takes a row, even if it has no images."""
        self._tiles_by_row[row] = tiles

    def send(self, chunk_rows: Sequence[int]) -> None:
        """Call this once the step's flat batch is on the device. `chunk_rows` are the rows that compute a prompt."""
        offsets = self._offsets(self._chunks_with_images(chunk_rows))
        token_count = len(offsets)
        torch.add(
            self._indices_in_sequence[:token_count], upload(self._device, offsets), out=self._positions[:token_count]
        )

    def _offsets(self, chunks: Iterator[Chunk]) -> NDArray[np.int32]:
        raise NotImplementedError

    def _chunks_with_images(self, chunk_rows: Sequence[int]) -> Iterator[Chunk]:
        for row in chunk_rows:
            if tiles := self._tiles_by_row[row]:
                tokens = np.flatnonzero(self._flat_batch.token_rows == row)
                yield Chunk(tiles, tokens, self._flat_batch.token_positions[tokens])


class ImageEnds(ImagePositions):
    """`Batch.image_ends`, for Gemma 4: an image's token attends to all keys up to the last token of its image."""

    def batch(self, tokens: int, has_prompts: bool) -> Batch:
        return replace(self._flat_batch.batch(tokens, has_prompts), image_ends=self._positions[:tokens])

    def _offsets(self, chunks: Iterator[Chunk]) -> NDArray[np.int32]:
        offsets = np.zeros(self._flat_batch.tokens, np.int32)
        for chunk in chunks:
            for tile in chunk.tiles:
                tokens, index_in_image = chunk.overlap(tile)
                offsets[tokens] = tile.tokens - 1 - index_in_image
        return offsets


class MultimodalRope(ImagePositions):
    """`Batch.rope_positions`, for Qwen's multimodal RoPE (M-RoPE). Create it before the decoder is recorded.

    A token has a position on each of three axes, and each pair of a head's elements follows one axis. A text token
    has the same position on all axes, so it uses a row of the ordinary RoPE table. An image's token adds its row and
    column to the height and the width. Its angles are written to a spare row of the table at each step.
    """

    def __init__(
        self, device: Device, flat_batch: FlatBatch, capacity: Capacity, table: Tensor, section: Sequence[int]
    ) -> None:
        super().__init__(device, flat_batch, capacity)
        self._final_shifts = np.zeros(capacity.max_num_seqs, np.int32)  # For each row: the sum of its images' shifts.
        self._rope_table = table
        self._first_spare_row, columns = self._rope_table.shape
        # All layers hold this one tensor, so we grow it in place, by a spare row for each token of a step.
        self._rope_table.resize_(self._first_spare_row + capacity.max_num_batched_tokens, columns)
        self._axis_of_columns = axis_of_pairs(section, columns // 2).repeat(2).to(self._device.where)

    def batch(self, tokens: int, has_prompts: bool) -> Batch:
        return replace(self._flat_batch.batch(tokens, has_prompts), rope_positions=self._positions[:tokens])

    def set_images(self, row: int, tiles: Sequence[Tile]) -> None:
        super().set_images(row, tiles)
        self._final_shifts[row] = sum(map(shift_after, tiles))

    def _offsets(self, chunks: Iterator[Chunk]) -> NDArray[np.int32]:
        offsets = self._final_shifts[self._flat_batch.token_rows]  # Every decode and draft follows all the images.
        for chunk in chunks:
            shift = 0
            offsets[chunk.tokens] = shift
            for tile in chunk.tiles:
                tokens, index_in_image = chunk.overlap(tile)
                if len(tokens):
                    first_row = self._first_spare_row + int(tokens[0])
                    self._write_angles(first_row, tile.start + shift, *np.divmod(index_in_image, tile.columns))
                    offsets[tokens] = self._first_spare_row + tokens - (tile.start + index_in_image)
                shift += shift_after(tile)
                offsets[chunk.tokens[chunk.positions >= tile.end]] = shift
        return offsets

    def _write_angles(
        self, first_row: int, start: int, rows: NDArray[np.integer], columns: NDArray[np.integer]
    ) -> None:
        """Fill spare rows for the tokens at these rows and columns of an image whose RoPE position is `start`."""
        by_axis = start + np.stack([np.zeros_like(rows), rows, columns], axis=1, dtype=np.int64)  # [tokens, 3]
        by_column = upload(self._device, by_axis)[:, self._axis_of_columns]
        self._rope_table[first_row : first_row + len(rows)] = self._rope_table.gather(0, by_column)


def image_positions_for(model: Model, flat_batch: FlatBatch, capacity: Capacity) -> ImagePositions | None:
    """None if the model treats an image's tokens like text."""
    device = model.kernels.device
    for stage in model.decoder.stages:
        if isinstance(layer := stage.sublayer, Attention):
            if layer.mrope_section:
                return MultimodalRope(device, flat_batch, capacity, layer.rotation.table, layer.mrope_section)
            if layer.heads.sees_whole_images:
                return ImageEnds(device, flat_batch, capacity)
    return None


def shift_after(tile: Tile) -> int:
    """An image advances the RoPE position by its longer side. So later tokens' positions get this negative offset."""
    return max(tile.rows, tile.columns) - tile.tokens


def axis_of_pairs(section: Sequence[int], pairs: int) -> Tensor:
    """[pairs]: the axes take turns, until height and width have as many pairs as `section` says. Time has the rest."""
    axes = torch.full((pairs,), TIME)
    for axis in (HEIGHT, WIDTH):
        axes[axis : 3 * section[axis] : 3] = axis
    return axes
