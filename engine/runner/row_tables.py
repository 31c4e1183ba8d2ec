"""What each sequence keeps on the device, in its row: its tokens, its block tables and its logit biases."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from chairlift.engine.messages import Capacity
from chairlift.engine.protocol import MAX_LISTED_TOKENS
from chairlift.kernels.devices import Device
from chairlift.kernels.interface import BLOCK_SIZE

BIAS_ENTRIES = 3 * MAX_LISTED_TOKENS  # Biases, stop tokens, and the model's own end tokens.


class RowTables:
    """The tables are columns of one tensor. Changes are gathered on the host, and `send` makes them in one scatter."""

    def __init__(self, device: Device, capacity: Capacity) -> None:
        self._device = device
        self._blocks_in_table = -(-capacity.max_model_len // BLOCK_SIZE)
        self._blocks_column = capacity.max_model_len
        self._biases_column = self._blocks_column + len(capacity.blocks_by_group) * self._blocks_in_table
        self._width = self._biases_column + 2 * BIAS_ENTRIES
        tables = device.zeros((capacity.max_num_seqs, self._width), torch.int32)
        self._words = tables.view(-1)
        self.tokens = tables[:, : self._blocks_column]
        self.blocks = torch.split(tables[:, self._blocks_column : self._biases_column], self._blocks_in_table, dim=1)
        self.biases = tables[:, self._biases_column :]
        self._changed_words: dict[int, int] = {}  # By index. A step can set an entry twice, and the last one counts.
        self._changed_ranges: list[NDArray[np.int64]] = []  # Each is [2, words]: indices, then values.

    def set_blocks(self, blocks: Iterable[tuple[int, int, int, int]]) -> None:
        for row, group, index, block in blocks:
            column = self._blocks_column + group * self._blocks_in_table + index
            self._changed_words[row * self._width + column] = block

    def set_draft(self, row: int, position: int, tokens: list[int]) -> None:
        self._changed_words.update(enumerate(tokens, row * self._width + position))

    def set_prompt(self, row: int, position: int, tokens: Sequence[int]) -> None:
        self._set_range(row, position, np.fromiter(tokens, np.int32, len(tokens)))

    def set_biases(self, row: int, tokens: list[int], biases: list[float]) -> None:
        entries = np.empty((len(tokens), 2), np.int32)
        entries[:, 0] = tokens
        entries[:, 1] = np.array(biases, np.float32).view(np.int32)
        self._set_range(row, self._biases_column, entries.ravel())

    def send(self) -> None:
        if not self._changed_words and not self._changed_ranges:
            return
        changes = np.array([list(self._changed_words), list(self._changed_words.values())], np.int64)
        if self._changed_ranges:
            changes = np.concatenate([changes, *self._changed_ranges], axis=1)
        self._changed_words.clear()
        self._changed_ranges.clear()
        indices, values = self._device.stage(changes).to(self._device.where, non_blocking=True)
        self._words.index_copy_(0, indices, values.int())

    def _set_range(self, row: int, column: int, values: NDArray[np.int32]) -> None:
        start = row * self._width + column
        self._changed_ranges.append(np.array([np.arange(start, start + len(values)), values], np.int64))
