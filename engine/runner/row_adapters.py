"""Which LoRA adapter each row has, and from that, which each token of a step has."""

import functools

import numpy as np

from chairlift.engine.messages import NewRequest
from chairlift.engine.model.lora import LoraSlots
from chairlift.engine.runner.flat_batch import Integers
from chairlift.engine.settings import Settings
from chairlift.engine.weights.adapter_weights import AdapterWeights
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.tensor_parallel import Ranks
from chairlift.kernels.interface import Kernels
from chairlift.kernels.lora import NO_ADAPTER, PANEL


def make_lora_slots(
    checkpoint: Checkpoint, settings: Settings, kernels: Kernels, ranks: Ranks | None, most_tokens: int
) -> LoraSlots | None:
    if not settings.enable_lora:
        return None
    open_adapter = functools.partial(AdapterWeights, checkpoint, ranks)
    return LoraSlots(kernels, settings.max_loras, settings.max_lora_rank or PANEL, most_tokens, open_adapter)


class RowAdapters:
    def __init__(self, slots: LoraSlots, rows: int) -> None:
        self._slots = slots
        self._slot_by_row = np.full(rows, NO_ADAPTER, np.int32)

    def add_request(self, new: NewRequest) -> None:
        self._slot_by_row[new.row] = new.adapter.slot if new.adapter else NO_ADAPTER

    def send(self, token_rows: Integers, sample_rows: Integers) -> None:
        self._slots.token_tiles.send(self._slot_by_row[token_rows])
        self._slots.sample_tiles.send(self._slot_by_row[sample_rows])
