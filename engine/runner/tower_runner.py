"""Runs the pieces of the vision tower's work that a step holds, and hands image embeddings to the decoder.

`scheduling/images.py` decides everything: which images are decoded, which tile the tower works on, and which pages of
the embedding cache hold a tile's embeddings. Under tensor parallelism, every rank runs the whole tower.
A tile is a part of an image that the tower encodes as a whole. A stage is about one layer of the tower, and a
piece is one stage for some of a tile's tokens. A connector projects the tower's output to the decoder's width.
"""

import functools
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.encoded import PromptImage
from chairlift.engine.images.preprocessing import Preprocessing
from chairlift.engine.messages import Capacity, ChunkTile, TowerCapacity, TowerPiece
from chairlift.engine.model.tower import Tower
from chairlift.engine.model.tower_pass import TileState, TowerPass
from chairlift.engine.runner.flat_batch import FlatBatch, Integers
from chairlift.engine.runner.packed_inputs import upload
from chairlift.engine.runner.recordings import shared_buffers
from chairlift.engine.runner.row_tables import RowTables
from chairlift.engine.runner.tower_inputs import TileInputs, prepare_image
from chairlift.kernels import fields
from chairlift.kernels.interface import Batch, Kernels
from chairlift.kernels.paging import BLOCK_SIZE
from chairlift.kernels.weight_format import ceil_div

MAX_PASS_PATCHES = 1024  # A longer piece is run in several passes. A GPU pads every pass to this size.
EMBEDDING_CACHE_BYTES = 128 << 20  # The cache is larger if one step could need more.
NO_IMAGE = -1  # In `Batch.image_rows`, this marks a text token.
NO_SAMPLES = np.zeros((0, fields.INPUTS), np.float32)
NO_DECODES = np.zeros(0, np.int32)


class TowerRunner:
    def __init__(self, tower: Tower, preprocessing: Preprocessing, kernels: Kernels, max_step_tokens: int) -> None:
        """`max_step_tokens` is the most tokens that the decoder takes in a step."""
        self.images: dict[int, list[TileInputs]] = {}  # The decoded images, by the slot that the scheduler gave them.
        self._tower = tower
        self._preprocessing = preprocessing
        self._kernels = kernels
        self._device = device = kernels.device
        spec = tower.spec
        max_tile_tokens = preprocessing.max_tile_patches // spec.patches_per_token
        self._pass_tokens = min(max(1, MAX_PASS_PATCHES // spec.patches_per_token), max_tile_tokens)

        # A step's chunks may start inside one tile and end inside another, and the tower may be at work on a third.
        needed_tokens = max_step_tokens + 3 * max_tile_tokens
        token_bytes = len(tower.connectors) * tower.embedding_size * kernels.dtype.itemsize
        affordable_tokens = EMBEDDING_CACHE_BYTES // token_bytes
        self.capacity = TowerCapacity(
            pages=ceil_div(max(needed_tokens, affordable_tokens), BLOCK_SIZE),
            patches_per_token=spec.patches_per_token,
            stage_weights=tower.stage_weights,
            attention_width=spec.heads * spec.head_size,
            whole_images=spec.whole_images,
        )
        cache_shape = (self.capacity.pages * BLOCK_SIZE, tower.embedding_size)
        self._embedding_cache = [kernels.matrix(*cache_shape, kernels.dtype) for _ in tower.connectors]
        self._image_rows = device.zeros((max_step_tokens,), torch.int32).fill_(NO_IMAGE)
        self._last_step_had_images = False

        # The colours' factors and offsets for each value of a patch, which turn bytes into normalised pixels.
        mean, std = (np.repeat(each, spec.patch_size**2) for each in (preprocessing.mean, preprocessing.std))
        self._pixel_scales = upload(device, (1 / (255 * std)).astype(np.float32))
        self._pixel_offsets = upload(device, (-mean / std).astype(np.float32))

        self._output_rows = device.zeros((self._pass_tokens,), torch.int32)  # Rows of the embedding cache.
        self._patch_batch = self._make_patch_batch()
        self._tower_pass = self._make_pass()
        stages = range(len(tower.stage_weights))  # On a GPU, each stage is recorded as one CUDA graph.
        self._stage_replays = [kernels.record(functools.partial(self._compute_stage, stage)) for stage in stages]

    @property
    def embedding_pages(self) -> list[Tensor]:
        """The embedding cache of each connector as [pages, values], with any padding between a page's rows."""
        pages = []
        for cache in self._embedding_cache:
            row_stride = cache.stride(0)
            shape = (self.capacity.pages, (BLOCK_SIZE - 1) * row_stride + cache.shape[1])
            pages.append(cache.as_strided(shape, (BLOCK_SIZE * row_stride, 1)))
        return pages

    def decode(self, image: PromptImage) -> list[TileInputs]:
        """Any thread may call this method. The caller puts the result in `images`."""
        return prepare_image(self._tower.spec, self._preprocessing, image)

    def run(self, pieces: list[TowerPiece]) -> None:
        for piece in pieces:
            end = piece.first + piece.count
            for first in range(piece.first, end, self._pass_tokens):
                self._run_pass(piece, tokens=range(first, min(first + self._pass_tokens, end)))

    def with_embeddings(self, batch: Batch) -> Batch:
        """The decoder's inputs, with the tensors from which its image tokens get their embeddings."""
        if not batch.has_prompts:
            return batch
        return replace(batch, image_rows=self._image_rows, image_embeddings=self._embedding_cache)

    def send_image_rows(self, tiles: list[ChunkTile], batch: FlatBatch) -> None:
        """Fill `Batch.image_rows` for the step that has just been laid out in the decoder's `batch`."""
        if not (tiles or self._last_step_had_images):
            return
        self._last_step_had_images = bool(tiles)
        image_rows = np.full(len(self._image_rows), NO_IMAGE, np.int32)
        for chunk_tile in tiles:
            tile = chunk_tile.tile
            y, x = np.divmod(batch.token_positions - tile.start, tile.row_stride)
            (in_tile,) = np.nonzero(
                (batch.token_rows == chunk_tile.row) & (y >= 0) & (y < tile.rows) & (x < tile.columns)
            )
            image_rows[in_tile] = cache_rows(chunk_tile.pages, tokens=(y * tile.columns + x)[in_tile])
        self._image_rows.copy_(self._device.stage(image_rows), non_blocking=True)

    def _compute_stage(self, stage: int) -> None:
        for connector, embeddings in self._tower.run_stage(stage, self._tower_pass).items():
            self._kernels.scatter(embeddings, self._output_rows, self._embedding_cache[connector])

    def _run_pass(self, piece: TowerPiece, tokens: range) -> None:
        """Run one stage on the patches of a range of the tile's image tokens."""
        inputs = self.images[piece.slot][piece.tile]
        patches_per_token = self.capacity.patches_per_token
        patches = slice(tokens.start * patches_per_token, tokens.stop * patches_per_token)
        self._patch_batch.begin(rows=NO_DECODES, positions=NO_DECODES)
        self._patch_batch.add_run(row=0, position=patches.start, tokens=patches.stop - patches.start, samples=0)
        self._patch_batch.send(NO_SAMPLES)
        if piece.stage == 0:
            self._send_patches(inputs, patches)
        if any(stage == piece.stage for stage, _ in self._tower.connectors):
            output_rows = cache_rows(piece.pages, np.arange(tokens.start, tokens.stop))
            self._output_rows[: len(tokens)].copy_(self._device.stage(output_rows), non_blocking=True)
            self._tower_pass.token_count.fill_(len(tokens))
        self._stage_replays[piece.stage]()

    def _send_patches(self, inputs: TileInputs, patches: slice) -> None:
        """Each torch operation here rounds every element alike, so the result does not depend on the range."""
        pixels, position_rows, position_weights, rope_table = (upload(self._device, each[patches]) for each in inputs)
        pixel_buffer, position_buffer = (
            rows.data[: len(pixels)] for rows in self._tower.input_buffers(self._tower_pass)
        )
        pixel_buffer.copy_((pixels * self._pixel_scales).add_(self._pixel_offsets))
        position_buffer.zero_()
        for rows, weights in zip(position_rows.T, position_weights.T, strict=True):
            position_buffer.add_(self._tower.position_embedding.index_select(0, rows).mul_(weights[:, None]))
        self._tower_pass.state.rope_table[patches] = rope_table
        self._tower_pass.batch.last_visible(self._tower.heads).fill_(len(inputs.pixels) - 1)

    def _make_patch_batch(self) -> FlatBatch:
        """To the attention kernels, a tile is the only sequence of a batch, and its patches are tokens."""
        max_patches = self._preprocessing.max_tile_patches
        capacity = Capacity(
            device=self._device.where.type,
            blocks=ceil_div(max_patches, BLOCK_SIZE),
            block_size=BLOCK_SIZE,
            max_model_len=max_patches,
            max_num_seqs=1,
            max_num_batched_tokens=self._pass_tokens * self.capacity.patches_per_token,
        )
        tables = RowTables(self._device, capacity)
        tables.set_blocks((0, 0, block, block) for block in range(capacity.blocks))
        span_tokens = self._kernels.span_tokens(self._tower.heads)
        return FlatBatch(self._device, capacity, tables, vocab_size=1, max_span_tokens=span_tokens)

    def _make_pass(self) -> TowerPass:
        kernels = self._kernels
        tower = self._tower
        max_patches = self._preprocessing.max_tile_patches
        pass_patches = self._pass_tokens * self.capacity.patches_per_token
        state = TileState(
            residual=kernels.matrix(max_patches, tower.spec.hidden_size, torch.float32),
            queries=kernels.matrix(max_patches, self.capacity.attention_width, kernels.dtype),
            caches=kernels.caches(ceil_div(max_patches, BLOCK_SIZE), 2 * [kernels.kv_block(tower.heads)]),
            rope_table=self._device.zeros((max_patches, 2 * tower.spec.rotated_pairs), torch.float32),
        )
        batch = self._patch_batch.batch(pass_patches, has_prompts=True)
        patch_indices = np.arange(pass_patches, dtype=np.int32)
        token_patches = patch_indices.reshape(self._pass_tokens, -1).T.copy()
        token_ranges = np.stack([token_patches[0], np.full_like(token_patches[0], len(token_patches))], axis=1)
        return TowerPass(
            kernels=kernels,
            batch=replace(batch, image_ends=self._device.zeros((pass_patches,), torch.int32)),
            state=state,
            token_count=self._device.zeros((1,), torch.int32),
            patch_indices=upload(self._device, patch_indices),
            token_ranges=upload(self._device, token_ranges),
            token_patches=upload(self._device, token_patches),
            allocate_for_patches=shared_buffers(kernels, pass_patches),
            allocate_for_tokens=shared_buffers(kernels, self._pass_tokens),
        )


def cache_rows(pages: list[int], tokens: Integers) -> NDArray[np.int32]:
    """The rows of the embedding cache for some of a tile's tokens. A page holds BLOCK_SIZE of them."""
    page_index, offset = np.divmod(tokens, BLOCK_SIZE)
    rows: NDArray[np.int32] = (np.array(pages)[page_index] * BLOCK_SIZE + offset).astype(np.int32)
    return rows
