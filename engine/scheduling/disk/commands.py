"""Collects the commands for the executors, and matches their answers to the reads that are under way."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from chairlift.engine.disk_cache.searcher import DiskSearcher
from chairlift.engine.disk_messages import (
    BlocksRead,
    CancelWrites,
    DiskBlock,
    DiskCommand,
    ReadBlocks,
    SetEngineKey,
    WriteBlocks,
)

# Times of use are rounded down to this, so a popular prefix's files are marked used only once in each such period.
USE_PERIOD_NS = 10 * 10**9


class PendingRead(NamedTuple):
    blocks: list[DiskBlock]
    finish: Callable[[list[DiskBlock]], None]
    answers: list[BlocksRead]  # Each executor sends one.


class DiskCommands:
    """The order of the commands among the steps keeps every block intact. Each executor handles them in that order.

    A block is "offered" when the executors are told to store it. They write it only if the disk lacks it.
    """

    def __init__(self, searcher: DiskSearcher, executors: int) -> None:
        self._searcher = searcher
        self._executors = executors
        self._has_sent_key = False
        self._offered: dict[tuple[int, int], int] = {}  # The time of use that each (group, block) was offered with.
        self._new_offers: dict[tuple[int, int], DiskBlock] = {}
        self._cancelled: list[tuple[int, int]] = []
        self._new_reads: list[ReadBlocks] = []
        self._reads: dict[int, PendingRead] = {}  # By the number of their `ReadBlocks`.
        self._read_numbers = itertools.count()

    def offer(self, block: DiskBlock) -> None:
        """The steps that have been scheduled so far must compute the whole block."""
        place = (block.group, block.block)
        if self._offered.get(place, 0) < block.used_ns:
            self._offered[place] = block.used_ns
            self._new_offers[place] = block

    def note_reuse(self, group: int, block: int) -> None:
        """The block is about to get other content, so its write must not happen any more."""
        if self._offered.pop((group, block), None) is not None:
            self._new_offers.pop((group, block), None)
            self._cancelled.append((group, block))

    def read(self, blocks: list[DiskBlock], compute_seconds: float, finish: Callable[[list[DiskBlock]], None]) -> None:
        """`finish` is called later, with the leading blocks that were filled. Until then no step may use the blocks."""
        number = next(self._read_numbers)
        self._reads[number] = PendingRead(blocks, finish, answers=[])
        self._new_reads.append(ReadBlocks(number, blocks, compute_seconds))

    def note_answer(self, answer: BlocksRead) -> None:
        """A block is usable once every executor has filled its shard of the block."""
        read = self._reads[answer.number]
        read.answers.append(answer)
        if answer.was_too_slow:
            self._searcher.rest()
        if len(read.answers) == self._executors:
            del self._reads[answer.number]
            read.finish(read.blocks[: min(each.count for each in read.answers)])

    def take_urgent(self) -> list[DiskCommand]:
        """The commands that must arrive before any step that has been scheduled since the last call."""
        commands: list[DiskCommand] = []
        if self._searcher.engine_key and not self._has_sent_key:
            self._has_sent_key = True
            commands.append(SetEngineKey(self._searcher.engine_key))
        if self._cancelled:
            commands.append(CancelWrites(self._cancelled))
        commands += self._new_reads
        self._cancelled, self._new_reads = [], []
        return commands

    def take_writes(self) -> list[DiskCommand]:
        """The commands that must arrive after every step that has been scheduled."""
        offers, self._new_offers = self._new_offers, {}
        return [WriteBlocks(list(offers.values()))] if offers else []


def time_of_use_ns() -> int:
    return time.time_ns() // USE_PERIOD_NS * USE_PERIOD_NS
