"""Tables on the device, with one row for each running sequence: its tokens, block tables and logit biases."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.messages import Capacity
from chairlift.engine.protocol import MAX_LISTED_TOKENS
from chairlift.engine.runner.packed_inputs import upload
from chairlift.kernels.devices import Device
from chairlift.kernels.paging import BLOCK_SIZE

MAX_BIAS_ENTRIES = 3 * MAX_LISTED_TOKENS  # Room for `logit_bias`, the stop tokens, and the model's own end tokens.


class RowTables:
    """The tables lie side by side in one tensor.

    Each `write_` method copies to the device at once. The `set_` methods collect changes on the host, and `send`
    applies them all in one scatter.
    """

    def __init__(self, device: Device, capacity: Capacity) -> None:
        self.device = device
        self._blocks_in_table = -(-capacity.max_model_len // BLOCK_SIZE)
        self._blocks_start = capacity.max_model_len
        self._biases_start = self._blocks_start + len(capacity.blocks_by_group) * self._blocks_in_table
        self._row_width = self._biases_start + 2 * MAX_BIAS_ENTRIES  # An entry is a token id and a float32's bits.
        tables = device.zeros((capacity.max_num_seqs, self._row_width), torch.int32)
        self._flat = tables.view(-1)
        self.tokens = tables[:, : self._blocks_start]
        self.blocks = torch.split(tables[:, self._blocks_start : self._biases_start], self._blocks_in_table, dim=1)
        self.biases = tables[:, self._biases_start :]
        self._pending_writes: dict[int, int] = {}  # The values that `send` will write, by their index in `_flat`.

    def write_prompt(self, row: int, position: int, tokens: Sequence[int]) -> None:
        self._write(self.tokens[row, position : position + len(tokens)], np.asarray(array("i", tokens)))

    def write_biases(self, row: int, tokens: list[int], biases: list[float]) -> None:
        entries = np.empty((len(tokens), 2), np.int32)
        entries[:, 0] = tokens
        entries[:, 1] = np.array(biases, np.float32).view(np.int32)
        self._write(self.biases[row, : entries.size], entries.ravel())

    def set_blocks(self, blocks: Iterable[tuple[int, int, int, int]]) -> None:
        for row, group, index, block in blocks:  # A group is the layers that share one kind of cache and a block table.
            column = self._blocks_start + group * self._blocks_in_table + index
            self._pending_writes[row * self._row_width + column] = block

    def set_draft(self, row: int, position: int, tokens: list[int]) -> None:
        self._pending_writes.update(enumerate(tokens, row * self._row_width + position))

    def send(self) -> None:
        if not self._pending_writes:
            return
        changes = np.array([list(self._pending_writes), list(self._pending_writes.values())], np.int64)
        self._pending_writes.clear()
        indices, values = upload(self.device, changes)
        self._flat.index_copy_(0, indices, values.int())

    def _write(self, target: Tensor, values: NDArray[np.int32]) -> None:
        if len(values):
            target.copy_(self.device.stage(values), non_blocking=True)
