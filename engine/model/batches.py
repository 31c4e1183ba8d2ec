"""The executor's rows, and the fixed buffers through which a step reads its work."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chairlift.engine.messages import Admission, Step
from chairlift.engine.model.draws import draws, stream_key
from chairlift.kernels.devices import Device
from chairlift.kernels.interface import BLOCK_SIZE, SAMPLING_FIELDS, Batch

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
DRAW, WANTS_LOGPROB = SAMPLING_FIELDS.index("draw"), SAMPLING_FIELDS.index("wants_logprob")


class Loaded(NamedTuple):
    """What the host remembers of a step, to run it and to read its result."""

    tokens: int
    samples: int
    silent: list[int]  # The step's entries that do not sample.
    wants_logprob: NDArray[np.float32]  # For each sample.


class BatchBuffers:
    """Each sequence has a row, with its tokens and blocks on the device, and its length and options here.

    The sampler appends to the tokens on the device, so a step can be loaded before the last one's result is known.
    """

    def __init__(self, device: Device, rows: int, tokens: int, positions: int, span_tokens: int) -> None:
        self._device, self._span_tokens, self._positions = device, span_tokens, positions
        self._tables = device.zeros((rows, positions + -(-positions // BLOCK_SIZE)), torch.int32)  # tokens, blocks
        self._computed = np.zeros(rows, np.int32)
        self._prompt_length = [0] * rows
        self._keys = np.zeros(rows, np.uint64)
        self._options = np.zeros((rows, len(SAMPLING_FIELDS)), np.float32)
        self._counting = np.arange(max(tokens, positions), dtype=np.int32)

        # One array holds all the inputs, so that one copy brings them to the device. Each starts on 16 bytes.
        sizes = [4, 4, 4, 4, tokens, tokens, 2 * (rows + tokens // span_tokens), rows, self._options.size]
        starts = list(itertools.accumulate((size + -size % 4 for size in sizes), initial=0))
        self._host, self._inputs = np.zeros(starts[-1], np.int32), device.zeros((starts[-1],), torch.int32)
        self._parts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        self._counts = self._host[:16:4]
        self._rows, self._token_positions, spans, self._sample_at, sampling = (self._host[p] for p in self._parts[4:])
        self._spans, self._sampling = spans.reshape(-1, 2), sampling.view(np.float32).reshape(rows, -1)

    def batch(self, tokens: int, has_prompts: bool) -> Batch:
        """The device's view of the inputs, for steps of up to this many tokens."""
        *counts, rows, positions, spans, sample_at, sampling = (self._inputs[part] for part in self._parts)
        token_count, decode_count, span_count, sample_count = (count[:1] for count in counts)
        most_spans = min(tokens, len(sample_at) + tokens // self._span_tokens)
        return Batch(
            token_count, decode_count, span_count, sample_count,
            rows[:tokens], positions[:tokens], spans.view(-1, 2)[:most_spans],
            sample_at[:tokens], sampling.view(torch.float32).view(len(sample_at), -1)[:tokens],
            self._tables[:, : self._positions], self._tables[:, self._positions :], has_prompts,
        )  # fmt: skip

    def load(self, step: Step) -> Loaded:
        if step.admissions or step.blocks:
            self._update_tables(step)
        decodes = len(step.decodes)
        rows = np.array(step.decodes, np.intp)
        self._rows[:decodes], self._token_positions[:decodes] = rows, self._computed[rows]
        self._computed[rows] += 1
        self._sample_at[:decodes] = self._spans[:decodes, 0] = self._counting[:decodes]
        self._spans[:decodes, 1] = 1

        token, samples, silent, spans = decodes, decodes, [], []
        for entry, (row, count) in enumerate(step.chunks, decodes):
            start = int(self._computed[row])
            self._computed[row] += count
            self._rows[token : token + count] = row
            self._token_positions[token : token + count] = self._counting[start : start + count]
            offsets = range(0, count, self._span_tokens)
            spans += [(start + offset, token + offset, min(self._span_tokens, count - offset)) for offset in offsets]
            token += count
            if start + count == self._prompt_length[row]:
                self._sample_at[samples] = token - 1
                samples += 1
            else:
                silent.append(entry)
        if spans:  # In order of their context, so that kernels can start on the longest.
            self._spans[decodes : decodes + len(spans)] = [span[1:] for span in sorted(spans)]
            rows = self._rows[self._sample_at[:samples]]

        sampling = self._options[rows]
        sampling[:, DRAW] = draws(self._keys[rows], self._computed[rows])
        self._sampling[:samples] = sampling
        self._counts[:] = token, decodes, decodes + len(spans), samples
        self._inputs.copy_(self._device.stage(self._host), non_blocking=True)
        return Loaded(token, samples, silent, sampling[:, WANTS_LOGPROB])

    def _update_tables(self, step: Step) -> None:
        width = self._tables.shape[1]
        # A row can change hands within a step, and then only its last holder's entry may be written.
        changes = {row * width + self._positions + index: block for row, index, block in step.blocks}
        for admission in step.admissions:
            self._admit(admission)
            changes.update(enumerate(admission.tokens, admission.row * width + admission.computed))
        staged = self._device.stage(np.array([list(changes), list(changes.values())], np.int64))
        places, values = staged.to(self._device.where, non_blocking=True)
        self._tables.view(-1).index_copy_(0, places, values.int())

    def _admit(self, admission: Admission) -> None:
        row, options = admission.row, admission.options
        self._computed[row] = admission.computed
        self._prompt_length[row] = admission.computed + len(admission.tokens)
        self._keys[row] = stream_key(options.seed)
        temperature = options.temperature if options.temperature >= GREEDY_BELOW else 0
        self._options[row] = temperature, options.top_k, options.top_p, options.min_p, 0, options.logprobs
