"""The `Backbone` (see `model_runner.py`) for decoders: models that generate, and some embedders and rerankers."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from chairlift.engine.messages import Capacity, NewRequest, Step
from chairlift.engine.model.model import Model
from chairlift.engine.runner.image_positions import image_positions_for
from chairlift.engine.runner.input_batch import InputBatch, PreparedInputs
from chairlift.engine.runner.recordings import OutputHead, RecordedDecoder
from chairlift.engine.runner.speculation.drafter import Drafts
from chairlift.engine.runner.tower_runner import TowerRunner
from chairlift.kernels.interface import Batch
from chairlift.kernels.lora import NO_ADAPTER


class DecoderBackbone:
    def __init__(
        self,
        model: Model,
        input_batch: InputBatch,
        readout: OutputHead,
        capacity: Capacity,
        generates: bool,
        tower: TowerRunner | None = None,
    ) -> None:
        self.kernels = model.kernels
        self.lora = model.lora
        self._input_batch = input_batch
        self._tower = tower
        self._image_positions = image_positions_for(model, input_batch, capacity) if tower else None
        self._decoder = RecordedDecoder(model, self._device_inputs, readout, capacity, generates)
        self._adapter_slots = np.full(capacity.max_num_seqs, NO_ADAPTER, np.int32)  # Each batch row's LoRA slot.

    def record(self, caches: list[Tensor], is_memory_trial: bool) -> None:
        """Capture the forward pass for replay. A memory trial only measures how much memory that takes."""
        self._decoder.record(caches, is_memory_trial)

    def add_request(self, new: NewRequest) -> None:
        self._adapter_slots[new.row] = new.adapter.slot if new.adapter else NO_ADAPTER
        self._input_batch.add_request(new)
        if self._image_positions:
            self._image_positions.set_images(new.row, new.tiles)

    def set_blocks(self, step: Step) -> None:
        self._input_batch.tables.set_blocks(step.blocks)

    def prepare(self, step: Step, drafts: Drafts) -> PreparedInputs:
        inputs = self._input_batch.prepare(step, drafts.lengths)
        if self._tower:
            self._tower.send_image_rows(step.chunk_tiles, self._input_batch)
        if self.lora:
            self.lora.token_tiles.upload(self._adapter_slots[self._input_batch.token_rows])
            self.lora.sample_tiles.upload(self._adapter_slots[inputs.sample_rows])
        if drafts.rejected_counts is not None:  # The step's positions still include the rejected draft tokens.
            self._input_batch.rewind_positions(drafts.rejected_counts)
        if self._image_positions:
            self._image_positions.send(chunk_rows=[row for row, _ in step.chunks])
        return inputs

    def forward(self, inputs: PreparedInputs, host_work: Callable[[], None] | None) -> Tensor:
        """`host_work` is called while the device runs the forward pass."""
        return self._decoder.forward(inputs.tokens, inputs.has_chunks_or_drafts, host_work)

    def _device_inputs(self, bucket: int, has_prompts: bool) -> Batch:
        batch = (self._image_positions or self._input_batch).batch(bucket, has_prompts)
        return self._tower.with_embeddings(batch) if self._tower else batch
