"""Schedules the vision tower's work, and keeps track of the executor's decoded images and cached embeddings.

A tile is a part of an image that the tower encodes as a whole (see `encoded.Tile`). A tile is encoded just before a
prefill chunk needs its tokens, so an image that lies in a cached prefix is neither decoded nor encoded. The tower works
on one tile at a time, in pieces that fit the latency target. A piece is one stage (about a layer) of the tower for
some of the tile's tokens. In a step, the pieces run before the decoder.
"""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from chairlift.engine.encoded import PackedRequest, PromptImage, Tile
from chairlift.engine.messages import Capacity, ChunkTile, LoadImage, TowerPiece
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.disk.tiles import DiskTiles
from chairlift.engine.scheduling.pacing import Pacer
from chairlift.engine.scheduling.sequence import Sequence, Status
from chairlift.engine.scheduling.step_plan import StepPlan

IMAGE_SLOTS = 4  # How many decoded images the executor holds.


class NeededTile(NamedTuple):
    image_key: Hashable  # Names the image in the caches.
    image: PromptImage
    index_in_image: int

    @property
    def key(self) -> Hashable:
        return self.image_key, self.index_in_image

    @property
    def tile(self) -> Tile:
        return self.image.tiles[self.index_in_image]


@dataclass(slots=True)
class ImageSlot:
    """The executor's room for one decoded image."""

    number: int
    image_key: Hashable = None
    is_loading: bool = False
    last_step: int = 0  # The last step that wanted the image.


@dataclass(slots=True)
class CachedTile:
    pages: list[int]  # The pages of the embedding cache that hold the tile's tokens, in order.
    last_step: int  # The last step that wanted the tile.


@dataclass(slots=True)
class TileInProgress:
    needed: NeededTile
    sequence: Sequence  # The sequence that last asked for the tile.
    slot: ImageSlot
    pages: list[int]
    done_tokens: int = 0  # Counted over all stages: stage * the tile's tokens + the tokens done in that stage.


class ImageScheduler:
    def __init__(
        self, capacity: Capacity, pacer: Pacer, shares_embeddings: bool, disk: DiskTiles | None = None
    ) -> None:
        """Without `shares_embeddings`, as with --no-prefix-cache, no request gets the embeddings of another."""
        assert capacity.tower
        self._tower = capacity.tower
        self._page_tokens = capacity.block_size
        self._max_step_tokens = capacity.max_num_batched_tokens
        self._pacer = pacer
        self._shares_embeddings = shares_embeddings
        self._slots = [ImageSlot(number) for number in range(IMAGE_SLOTS)]
        self._free_pages = list(reversed(range(self._tower.pages)))
        self._cached_tiles: OrderedDict[Hashable, CachedTile] = OrderedDict()  # The least recently used tile is first.
        self._tile_in_progress: TileInProgress | None = None
        self._disk = disk
        self._key_being_read: Hashable = None  # A tile is read from the disk only while no tile is in progress.
        self._messages: list[LoadImage] = []

    def encoding_work(self, request: PackedRequest) -> Work:
        """The tower's work for those of the prompt's tiles whose embeddings are not cached."""
        work = Work()
        all_stages = range(len(self._tower.stage_weights))
        for needed in self._overlapping_tiles(request, 0, request.prompt_tokens):
            if needed.key not in self._cached_tiles:
                work = self._work_with_stages(work, needed.tile, all_stages, needed.tile.tokens)
        return work

    def plan_chunk(self, plan: StepPlan, decodes: Work, sequence: Sequence, wanted: int) -> int:
        """Add to the step the tower's work for the sequence's next `wanted` tokens, as far as there is time.

        Returns how many of those tokens the decoder can compute in this step. The caller must add that chunk.
        """
        start = sequence.computed
        wanted = min(wanted, self._max_step_tokens - plan.work.tokens)
        ready_tokens = self._encode_ahead(plan, decodes, sequence, wanted)
        count = self._pacer.chunk_size(decodes, plan.work, start, ready_tokens)
        if count and self._tower.whole_images:
            count = self._end_outside_tiles(sequence, count, is_first_work=plan.work == decodes)
        for needed in self._overlapping_tiles(sequence.source, start, start + count) if count else ():
            plan.step.chunk_tiles.append(ChunkTile(sequence.row, needed.tile, self._cached_tiles[needed.key].pages))
        return count

    def is_loading_for(self, sequence: Sequence) -> bool:
        """Whether the executor is still decoding or reading the image that the sequence's next token belongs to."""
        loading_keys = [slot.image_key for slot in self._slots if slot.is_loading]
        next_tiles = self._overlapping_tiles(sequence.source, sequence.computed, sequence.computed + 1)
        return any(needed.image_key in loading_keys or needed.key == self._key_being_read for needed in next_tiles)

    def take_messages(self) -> list[LoadImage]:
        messages, self._messages = self._messages, []
        return messages

    def finish_loading(self, slot_number: int, succeeded: bool, prefilling: list[Sequence]) -> list[Sequence]:
        """Returns the sequences that need the image, if it could not be decoded. The caller must end them."""
        slot = self._slots[slot_number]
        slot.is_loading = False
        if succeeded:
            return []
        image_key, slot.image_key = slot.image_key, None

        def needs_image(sequence: Sequence) -> bool:
            remaining = self._overlapping_tiles(sequence.source, sequence.computed, sequence.prompt_tokens)
            return any(needed.image_key == image_key for needed in remaining)

        return list(filter(needs_image, prefilling))

    def _encode_ahead(self, plan: StepPlan, decodes: Work, sequence: Sequence, wanted: int) -> int:
        """Returns how many of the sequence's next `wanted` tokens are text or have their embeddings."""
        start = sequence.computed
        for needed in self._overlapping_tiles(sequence.source, start, start + wanted) if wanted else ():
            while needed.key not in self._cached_tiles:
                if not self._start_or_continue_tile(plan, sequence, needed):
                    return max(0, needed.tile.start - start)
                if not self._finish_current_tile(plan, decodes):
                    return 0  # The step is full.
            self._cached_tiles.move_to_end(needed.key)
            self._cached_tiles[needed.key].last_step = plan.step.number
        return wanted

    def _end_outside_tiles(self, sequence: Sequence, count: int, is_first_work: bool) -> int:
        """Shorten a chunk that would end inside a tile, so that it ends before the tile.

        A chunk that starts with the tile cannot be shortened. It waits for a step that has no other prefill work, and
        then takes the whole tile, even if that exceeds the latency target.
        """
        start = sequence.computed
        split = next(self._overlapping_tiles(sequence.source, start + count, start + count), None)
        if split is None:
            return count
        if split.tile.start > start:
            return split.tile.start - start
        return split.tile.end - start if is_first_work else 0

    def _overlapping_tiles(self, source: PackedRequest, start: int, end: int) -> Iterator[NeededTile]:
        """The prompt's tiles that begin before position `end`, and end after position `start`."""
        # As in the prefix cache, API keys and salts keep requests from finding out, by timing, what others have sent.
        scope = (source.key, source.cache_salt) if self._shares_embeddings else source.request
        for image in source.images:
            for index, tile in enumerate(image.tiles):
                if tile.start < end and start < tile.end:
                    yield NeededTile((scope, image.digest), image, index)

    def _start_or_continue_tile(self, plan: StepPlan, sequence: Sequence, needed: NeededTile) -> bool:
        """Set `_tile_in_progress` to the needed tile, or leave it at a tile that another sequence still needs.

        Returns False if the needed tile cannot be started yet, for lack of its pixels or of pages.
        """
        current = self._tile_in_progress
        if current and current.needed.key == needed.key:
            current.sequence = sequence
        elif current and current.sequence.status is not Status.PREFILLING:
            self._free_pages += current.pages
            self._tile_in_progress = None
        if self._tile_in_progress:
            return True
        if self._key_being_read or self._waits_for_disk(sequence, needed, plan.step.number):
            return False
        slot = self._find_or_load_slot(needed, plan.step.number)
        if slot is None or slot.is_loading:
            return False
        pages = self._take_pages(needed.tile, plan.step.number)
        if pages:
            self._tile_in_progress = TileInProgress(needed, sequence, slot, pages)
        return bool(pages)

    def _waits_for_disk(self, sequence: Sequence, needed: NeededTile, step: int) -> bool:
        """Starts to read the tile if the disk has it. Returns False if the tile must be encoded instead."""
        if not self._disk or any(slot.image_key == needed.image_key for slot in self._slots):
            return False
        is_stored = self._disk.has(needed.key, self._page_count(needed.tile))
        if is_stored and (pages := self._take_pages(needed.tile, step)):
            self._key_being_read = needed.key
            all_stages = range(len(self._tower.stage_weights))
            seconds = self._pacer.seconds(self._work_with_stages(Work(), needed.tile, all_stages, needed.tile.tokens))
            self._disk.read(needed.key, pages, sequence.request, seconds, functools.partial(self._finish_read, pages))
        return is_stored is not False

    def _finish_read(self, pages: list[int], succeeded: bool) -> None:
        if succeeded:
            self._cached_tiles[self._key_being_read] = CachedTile(pages, last_step=0)
        else:
            self._free_pages += pages
        self._key_being_read = None

    def _finish_current_tile(self, plan: StepPlan, decodes: Work) -> bool:
        """Add pieces to the step until the tile is encoded. Returns False if the step's time runs out first."""
        current = self._tile_in_progress
        assert current
        tile = current.needed.tile
        last_stage = len(self._tower.stage_weights) - 1
        current.slot.last_step = plan.step.number
        while (stage := current.done_tokens // tile.tokens) <= last_stage:
            first = current.done_tokens % tile.tokens
            with_piece = functools.partial(self._work_with_stages, plan.work, tile, range(stage, stage + 1))
            count = self._pacer.piece_size(decodes, plan.work, with_piece, wanted=tile.tokens - first)
            if count:
                piece = TowerPiece(
                    current.slot.number, current.needed.index_in_image, stage, first, count, current.pages
                )
                plan.add_piece(current.sequence, piece, with_piece(count))
                current.done_tokens += count
            if first + count < tile.tokens:
                return False
        self._cached_tiles[current.needed.key] = CachedTile(current.pages, plan.step.number)
        if self._disk:
            self._disk.store(current.needed.key, current.pages)
        self._tile_in_progress = None
        return True

    def _work_with_stages(self, work: Work, tile: Tile, stages: range, count: int) -> Work:
        """Add these stages' work on the patches of `count` of the tile's tokens."""
        patches = count * self._tower.patches_per_token
        weights = sum(self._tower.stage_weights[stages.start : stages.stop])
        attention_layers = stages.stop - max(1, stages.start)  # Stage 0 has no attention.
        pairs = attention_layers * patches * tile.tokens * self._tower.patches_per_token
        return work._replace(
            tower_products=work.tower_products + patches * weights,
            tower_attention=work.tower_attention + 2 * pairs * self._tower.attention_width,  # Keys, then values.
        )

    def _find_or_load_slot(self, needed: NeededTile, step: int) -> ImageSlot | None:
        """The slot with the image. If it has none, starts to load it into the slot that was wanted least recently."""
        slot = next((each for each in self._slots if each.image_key == needed.image_key), None)
        if slot is None:
            idle = [each for each in self._slots if each.last_step < step and not each.is_loading]
            if not idle:
                return None
            slot = min(idle, key=lambda each: each.last_step)
            slot.image_key = needed.image_key
            slot.is_loading = True
            self._messages.append(LoadImage(slot.number, needed.image))
        slot.last_step = step
        return slot

    def _page_count(self, tile: Tile) -> int:
        return -(-tile.tokens // self._page_tokens)

    def _take_pages(self, tile: Tile, step: int) -> list[int]:
        """Evicts tiles as needed, but none that this step reads. The list is empty if there is no room."""
        page_count = self._page_count(tile)
        while len(self._free_pages) < page_count:
            oldest_key, oldest = next(iter(self._cached_tiles.items()))
            if oldest.last_step == step:
                return []
            self._free_pages += self._cached_tiles.pop(oldest_key).pages
            if self._disk:
                self._disk.note_reuse(oldest.pages)
        return [self._free_pages.pop() for _ in range(page_count)]
