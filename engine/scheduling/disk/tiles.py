"""Keeps the vision tower's output on the disk, so that an image is encoded only once.

A prefix is cached in whole blocks, so the end of a prompt's last image is often left out of the prefix. The decoder
then needs the image's embeddings again. They are stored like one more cache group, whose blocks are the pages of the
embedding cache. A tile is a part of an image that the tower encodes as a whole.
"""

import time
from collections.abc import Callable, Hashable
from hashlib import sha256

from msgspec import msgpack

from chairlift.engine.disk_cache.searcher import DiskSearcher, IsStored, Search
from chairlift.engine.disk_messages import DiskBlock
from chairlift.engine.scheduling.disk.commands import DiskCommands, time_of_use_ns


class DiskTiles:
    """A tile's key names its image, its place in the image, and the API key and salt of its request."""

    def __init__(self, searcher: DiskSearcher, commands: DiskCommands, log: Callable[..., object]) -> None:
        self._searcher = searcher
        self._commands = commands
        self._log = log
        self._group = len(searcher.block_bytes) - 1  # The embedding cache comes after the decoder's cache groups.
        self._searches: dict[Hashable, Search] = {}  # The searches that did not answer at once.
        self._failed_key: Hashable = None  # The latest tile that was found, but could not be read.

    def store(self, key: Hashable, pages: list[int]) -> None:
        """The steps that have been scheduled so far must encode the whole tile."""
        for block in self._blocks(key, pages):
            self._commands.offer(block)

    def note_reuse(self, pages: list[int]) -> None:
        for page in pages:
            self._commands.note_reuse(self._group, page)

    def has(self, key: Hashable, page_count: int) -> bool | None:
        """Whether the disk has the tile, or None if the answer is not in yet."""

        def search(is_stored: IsStored) -> int:
            return all(is_stored(self._group, page_hash(key, index)) for index in range(page_count))

        pending = self._searches.pop(key, None)
        if key == self._failed_key or not (pending or self._searcher.is_available):
            return False
        pending = pending or self._searcher.start(search, page_count)
        outcome = self._searcher.outcome(pending)
        if outcome is None:
            now = time.monotonic()  # A search is forgotten after its deadline, since its request may have ended.
            self._searches = {other: each for other, each in self._searches.items() if now < each.deadline + 1}
            self._searches[key] = pending
            return None
        return bool(outcome)

    def read(
        self, key: Hashable, pages: list[int], request: int, encoding_seconds: float, finish: Callable[[bool], None]
    ) -> None:
        """`finish` is called later, with whether the pages now hold the tile."""
        began = time.monotonic()

        def finish_read(filled: list[DiskBlock]) -> None:
            size = len(filled) * self._searcher.block_bytes[self._group]
            self._log("disk_read", request=request, seconds=time.monotonic() - began, tokens=0, bytes=size)
            is_whole = len(filled) == len(pages)
            if is_whole:
                self.store(key, pages)  # This marks the files as used.
            else:
                self._failed_key = key
            finish(is_whole)

        self._commands.read(self._blocks(key, pages), encoding_seconds, finish_read)

    def _blocks(self, key: Hashable, pages: list[int]) -> list[DiskBlock]:
        used_ns = time_of_use_ns()
        return [DiskBlock(self._group, page, page_hash(key, index), used_ns) for index, page in enumerate(pages)]


def page_hash(key: Hashable, index: int) -> bytes:
    return sha256(msgpack.encode((key, index))).digest()
