"""Lays out one forward pass as a flat batch. The buffers never move, because a CUDA graph replays fixed addresses.

A run is all the tokens that one sequence has in the step. Plain decodes, which are runs of one token, come first.
A span is the piece of a run that attention takes at once. Each span reads the KV cache again, so spans are made as long
as possible. A sample is a token whose logits are computed. A row is a sequence's place in the batch's tables.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.messages import Capacity
from chairlift.engine.runner.packed_inputs import PackedInputs
from chairlift.engine.runner.row_tables import RowTables
from chairlift.kernels.devices import Device
from chairlift.kernels.interface import Batch

Integers = NDArray[np.integer]


class FlatBatch:
    """Call `begin`, then `add_run` for each run, then `send`."""

    def __init__(
        self, device: Device, capacity: Capacity, tables: RowTables, vocab_size: int, max_span_tokens: int
    ) -> None:
        max_tokens = capacity.max_num_batched_tokens
        max_samples = capacity.max_samples
        self._device = device
        self._tables = tables
        self._max_span_tokens = max_span_tokens
        max_spans = max_samples + max_tokens // max_span_tokens
        self._inputs = PackedInputs(device, tokens=max_tokens, spans=max_spans, samples=max_samples)
        self._arange = np.arange(max(max_tokens, capacity.max_model_len), dtype=np.int32)
        self._device_masks = device.zeros((max_samples, -(-vocab_size // 32)), torch.int32)
        self.masks = np.zeros(self._device_masks.shape, np.uint32)  # For each sample, a bit for each allowed token.
        # These count what has been added since `begin`.
        self.tokens = 0
        self.samples = 0
        self.runs = 0
        self._decode_count = 0
        # For each span after the plain decodes: its position in its sequence, its index in the batch, and its length.
        self._spans: list[tuple[int, int, int]] = []

    @property
    def has_chunks_or_drafts(self) -> bool:
        return bool(self._spans)

    @property
    def token_rows(self) -> Integers:
        return self._inputs.host.rows[: self.tokens]

    @property
    def token_positions(self) -> Integers:
        return self._inputs.host.positions[: self.tokens]

    def batch(self, tokens: int, has_prompts: bool) -> Batch:
        """The device's view of the inputs, for passes of up to this many tokens. `has_prompts` includes drafts."""
        inputs = self._inputs.on_device
        return Batch(
            token_count=inputs.token_count,
            decode_count=inputs.decode_count,
            span_count=inputs.span_count,
            run_count=inputs.run_count,
            kept_run_count=inputs.kept_run_count,
            sample_count=inputs.sample_count,
            rows=inputs.rows[:tokens],
            positions=inputs.positions[:tokens],
            rope_positions=inputs.positions[:tokens],  # In a text, a token's RoPE position is its index.
            spans=inputs.spans[:tokens],
            runs=inputs.runs[:tokens],
            sample_at=inputs.sample_at[:tokens],
            sampling=inputs.sampling,
            masks=self._device_masks,
            token_table=self._tables.tokens,
            block_tables=self._tables.blocks,
            block_table=self._tables.blocks[0],
            bias_table=self._tables.biases,
            has_prompts=has_prompts,
        )

    def begin(self, rows: Integers, positions: Integers) -> None:
        """Start a new batch with these plain decodes. Each is one token, one span, one run and one sample."""
        host = self._inputs.host
        count = len(rows)
        host.rows[:count] = rows
        host.positions[:count] = positions
        host.sample_at[:count] = self._arange[:count]
        host.spans[:count, 0] = self._arange[:count]
        host.spans[:count, 1] = 1
        host.runs[:count] = host.spans[:count]
        self.tokens = self.samples = self.runs = self._decode_count = count
        self._spans = []

    def add_run(self, row: int, position: int, tokens: int, samples: int) -> range:
        """Add a run whose last `samples` tokens need logits. Return the indices of those samples in the batch."""
        host = self._inputs.host
        first = self.tokens
        end = first + tokens
        host.rows[first:end] = row
        host.positions[first:end] = self._arange[position : position + tokens]
        host.runs[self.runs] = first, tokens
        for offset in range(0, tokens, self._max_span_tokens):
            self._spans.append((position + offset, first + offset, min(self._max_span_tokens, tokens - offset)))
        sample_indices = range(self.samples, self.samples + samples)
        host.sample_at[sample_indices.start : sample_indices.stop] = self._arange[end - samples : end]
        self.tokens = end
        self.samples = sample_indices.stop
        self.runs += 1
        return sample_indices

    def sample_rows_and_positions(self) -> tuple[Integers, Integers]:
        host = self._inputs.host
        sample_at = host.sample_at[: self.samples]
        return host.rows[sample_at], host.positions[sample_at]

    def send(self, sampling: NDArray[np.float32], tentative_runs: int = 0) -> None:
        """Copy the batch to the device. The last `tentative_runs` runs are drafts, which save no recurrent state."""
        host = self._inputs.host
        span_count = self._decode_count + len(self._spans)
        if self._spans:
            self._spans.sort()  # Sort by position, so that the kernels can start with the longest context.
            host.spans[self._decode_count : span_count] = [(first, tokens) for _, first, tokens in self._spans]
        host.sampling[: self.samples] = sampling
        host.token_count[0] = self.tokens
        host.decode_count[0] = self._decode_count
        host.span_count[0] = span_count
        host.run_count[0] = self.runs
        host.kept_run_count[0] = self.runs - tentative_runs
        host.sample_count[0] = self.samples
        self._tables.send()
        self._inputs.send()

    def send_masks(self) -> None:
        staged = self._device.stage(self.masks[: self.samples].view(np.int32))
        self._device_masks[: self.samples].copy_(staged, non_blocking=True)

    def rewind_positions(self, rejected_counts: Tensor) -> None:
        """After `send`, subtract each row's count of rejected drafted tokens from its positions, on the device."""
        inputs = self._inputs.on_device
        inputs.positions[: self.tokens].sub_(rejected_counts[inputs.rows[: self.tokens]])

    def shorten_runs(self, rejected_counts: Tensor) -> None:
        """After `send`, subtract each row's count of rejected drafted tokens from its run's length, on the device."""
        inputs = self._inputs.on_device
        sample_at = inputs.sample_at[: self.samples]
        sample_at.sub_(rejected_counts[inputs.rows[sample_at]])
        runs = inputs.runs[: self.runs]
        runs[:, 1].sub_(rejected_counts[inputs.rows[runs[:, 0]]])
