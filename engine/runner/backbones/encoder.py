"""The `Backbone` (see `model_runner.py`) for encoders. Prompts are never chunked, and are joined without padding."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chairlift.engine.messages import Capacity, NewRequest, Step
from chairlift.engine.model.encoder import Encoder, EncoderBatch
from chairlift.engine.model.lora import LoraSlots
from chairlift.engine.runner.input_batch import PreparedInputs, SequenceSamples
from chairlift.engine.runner.recordings import Recordings, shared_buffers
from chairlift.engine.runner.speculation.drafter import Drafts
from chairlift.engine.weights.pooling_config import PoolingMode
from chairlift.kernels import fields
from chairlift.kernels.interface import Rows


class EncoderBackbone:
    lora: LoraSlots | None = None

    def __init__(self, encoder: Encoder, mode: PoolingMode, capacity: Capacity) -> None:
        self.kernels = encoder.kernels
        device = self.kernels.device
        max_tokens = capacity.max_num_batched_tokens
        max_prompts = capacity.max_num_seqs
        self._encoder = encoder
        self._pooling_mode = mode
        self._counts = device.zeros((2, 1), torch.int32)  # The number of tokens, and the number of prompts.
        self._token_ids = device.zeros((max_tokens,), torch.int32)
        self._position_ids = device.zeros((max_tokens,), torch.int32)
        self._runs = device.zeros((max_prompts, 2), torch.int32)  # Each prompt's first token, and its length.
        self._pooled_ranges = device.zeros((max_prompts, 2), torch.int32)  # Likewise, the tokens that are averaged.
        self._token_buffers = shared_buffers(self.kernels, max_tokens)
        self._prompt_buffers = shared_buffers(self.kernels, max_prompts)
        self._recordings = Recordings(self.kernels, max_tokens)
        self._requests: dict[int, NewRequest] = {}  # Each row's request, until its prompt fits in a step.

    def record(self, caches: list[Tensor], is_memory_trial: bool) -> None:
        token_count, prompt_count = self._counts

        def forward(bucket: int) -> Tensor:
            batch = EncoderBatch(
                token_count=token_count,
                token_ids=self._token_ids[:bucket],
                places=self._position_ids[:bucket],
                runs=Rows(self._runs, prompt_count),
                pooled_ranges=self._pooled_ranges,
            )
            return self._encoder.forward(batch, self._token_buffers, self._prompt_buffers)

        self._recordings.record(forward, is_memory_trial)

    def add_request(self, new: NewRequest) -> None:
        self._requests[new.row] = new

    def set_blocks(self, step: Step) -> None:
        """An encoder has no KV cache."""

    def prepare(self, step: Step, drafts: Drafts) -> PreparedInputs:
        token_ids: list[int] = []
        position_ids: list[int] = []
        runs = []
        # A reranker's prompt is a query and a document. The document uses the position table's second half.
        second_text_offset = self._encoder.positions
        for row, count in step.chunks:
            new = self._requests.pop(row)
            first_text_length = min(count, new.rules.first_text_tokens)
            runs.append((len(token_ids), count))
            token_ids += new.tokens
            position_ids += [
                *range(first_text_length),
                *range(second_text_offset + first_text_length, second_text_offset + count),
            ]
        self._send(self._counts, [[len(token_ids)], [len(runs)]])
        self._send(self._token_ids, token_ids)
        self._send(self._position_ids, position_ids)
        self._send(self._runs, runs)
        self._send(self._pooled_ranges, runs if self._pooling_mode == "mean" else [(first, 1) for first, _ in runs])
        return PreparedInputs(
            tokens=len(token_ids),
            has_chunks_or_drafts=True,
            sample_rows=np.array([row for row, _ in step.chunks]),
            sampling=np.zeros((len(runs), fields.INPUTS), np.float32),
            draft_samples={},
            chunk_samples=[SequenceSamples(range(0), drawn=range(chunk, chunk + 1)) for chunk in range(len(runs))],
        )

    def forward(self, inputs: PreparedInputs, host_work: Callable[[], None] | None) -> Tensor:
        return self._recordings.replay(inputs.tokens, host_work)

    def _send(self, target: Tensor, values: list[Any]) -> None:
        target[: len(values)].copy_(self.kernels.device.stage(np.array(values, np.int32)), non_blocking=True)
