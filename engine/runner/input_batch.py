"""The fixed buffers through which a step reads its work."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chairlift.engine.messages import Capacity, NewRequest, Step
from chairlift.engine.protocol import MAX_LISTED_TOKENS
from chairlift.engine.runner.constraint import Constraint
from chairlift.engine.runner.rng import draws, stream_key
from chairlift.kernels import fields
from chairlift.kernels.devices import Device
from chairlift.kernels.interface import BLOCK_SIZE, Batch

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
BIAS_ENTRIES = 3 * MAX_LISTED_TOKENS  # Biases, stop tokens, and the model's own end tokens.
NO_DRAFTS: Mapping[int, list[int]] = {}


class PreparedInputs(NamedTuple):
    """What the host remembers of a step, to run it and to read its result."""

    tokens: int
    rows: NDArray[np.integer]  # [samples]
    sampling: NDArray[np.float32]  # [samples, fields.INPUTS]
    chunk_samples: list[tuple[int, int]]  # For each chunk: samples that score its prompt, and samples that draw.


class InputBatch:
    """Each sequence has a row, with its tokens, blocks and biases on the device, and its length and options here.

    The sampler appends to the tokens on the device, so a step can be loaded before the last one's result is known.
    """

    def __init__(self, device: Device, capacity: Capacity, vocabulary: int, span_tokens: int) -> None:
        rows, tokens, samples = capacity.max_num_seqs, capacity.max_num_batched_tokens, capacity.max_samples
        self._device, self._span_tokens = device, span_tokens
        self._blocks_at = capacity.max_model_len
        self._group_width = -(-capacity.max_model_len // BLOCK_SIZE)
        self._biases_at = self._blocks_at + (1 + len(capacity.groups)) * self._group_width
        self._tables = device.zeros((rows, self._biases_at + 2 * BIAS_ENTRIES), torch.int32)
        self._masks = device.zeros((samples, -(-vocabulary // 32)), torch.int32)
        self.masks = np.zeros(self._masks.shape, np.uint32)
        self.computed = np.zeros(rows, np.int32)
        self._admissions: dict[int, NewRequest] = {}
        self._keys = np.zeros(rows, np.uint64)
        self._options = np.zeros((rows, fields.INPUTS), np.float32)
        self._too_short: set[int] = set()  # Rows that have a minimum length.
        self._counting = np.arange(max(tokens, capacity.max_model_len), dtype=np.int32)

        # One array holds all the inputs, so that one copy brings them to the device. Each starts on 16 bytes.
        sizes = [4, 4, 4, 4, 4, tokens, tokens, 2 * (samples + tokens // span_tokens), 2 * samples, samples]
        sizes.append(samples * fields.INPUTS)
        starts = list(itertools.accumulate((size + -size % 4 for size in sizes), initial=0))
        self._host, self._inputs = np.zeros(starts[-1], np.int32), device.zeros((starts[-1],), torch.int32)
        self._parts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        self._counts = self._host[:20:4]
        self._rows, self._positions, spans, runs, self._sample_at, sampling = (self._host[p] for p in self._parts[5:])
        self._spans, self._runs = spans.reshape(-1, 2), runs.reshape(-1, 2)
        self._runs_needed = any(group.kind == "state" for group in capacity.groups)
        self._sampling = sampling.view(np.float32).reshape(samples, -1)

    def batch(self, tokens: int, has_prompts: bool) -> Batch:
        """The device's view of the inputs, for steps of up to this many tokens."""
        *counts, rows, positions, spans, runs, sample_at, sampling = (self._inputs[part] for part in self._parts)
        token_count, decode_count, span_count, run_count, sample_count = (count[:1] for count in counts)
        samples, tables = len(sample_at), self._tables
        block_tables = torch.split(tables[:, self._blocks_at : self._biases_at], self._group_width, dim=1)
        return Batch(
            token_count, decode_count, span_count, run_count, sample_count, rows[:tokens], positions[:tokens],
            spans.view(-1, 2)[: min(tokens, samples + tokens // self._span_tokens)], runs.view(-1, 2)[:tokens],
            sample_at[:tokens], sampling.view(torch.float32).view(samples, -1), self._masks,
            tables[:, : self._blocks_at], block_tables, block_tables[0], tables[:, self._biases_at :],
            samples, has_prompts,
        )  # fmt: skip

    def load(self, step: Step, drafts: Mapping[int, list[int]] = NO_DRAFTS) -> PreparedInputs:
        """Each drafted token is laid out as one more decode of its row, and counts as computed."""
        if step.new_requests or step.blocks or drafts:
            self._update_tables(step, drafts)
        rows: NDArray[np.integer] = np.array(step.decodes, np.intp)
        positions = self.computed[rows]
        self.computed[rows] = positions + 1
        if drafts:
            counts = [1 + len(drafts.get(row, ())) for row in step.decodes]
            self.computed[rows] = positions + counts
            rows, positions = rows.repeat(counts), positions.repeat(counts) + [i for n in counts for i in range(n)]
        decodes = len(rows)
        self._rows[:decodes], self._positions[:decodes] = rows, positions
        self._sample_at[:decodes] = self._spans[:decodes, 0] = self._counting[:decodes]
        self._spans[:decodes, 1] = 1

        tokens, spans, chunk_samples = self._lay_out_chunks(step.chunks, decodes)
        samples = decodes + sum(map(sum, chunk_samples))
        if step.chunks:
            rows, positions = self._rows[self._sample_at[:samples]], self._positions[self._sample_at[:samples]]
        sampling = self._sampling[:samples] = self._sampling_inputs(rows, positions, chunk_samples, decodes)
        if self._runs_needed:
            lengths = np.array([1] * decodes + [count for _, count in step.chunks], np.int32)
            self._runs[: len(lengths), 0], self._runs[: len(lengths), 1] = lengths.cumsum() - lengths, lengths
        self._counts[:] = tokens, decodes, spans, decodes + len(step.chunks), samples
        self._inputs.copy_(self._device.stage(self._host), non_blocking=True)
        return PreparedInputs(tokens, rows, sampling, chunk_samples)

    def send_masks(self, samples: int) -> None:
        self._masks[:samples].copy_(self._device.stage(self.masks[:samples].view(np.int32)), non_blocking=True)

    def _lay_out_chunks(self, chunks: list[tuple[int, int]], decodes: int) -> tuple[int, int, list[tuple[int, int]]]:
        token, sample, spans, chunk_samples = decodes, decodes, [], []
        for row, count in chunks:
            start, admission = self.computed.item(row), self._admissions[row]
            self.computed[row] = end = start + count
            self._rows[token : token + count], self._positions[token : token + count] = row, self._counting[start:end]
            offsets = range(0, count, self._span_tokens)
            spans += [(start + offset, token + offset, min(self._span_tokens, count - offset)) for offset in offsets]
            token += count
            drawn = int(end == len(admission.tokens))
            scored = 0 if admission.score_from is None else max(0, end - drawn - max(start, admission.score_from))
            self._sample_at[sample : sample + scored + drawn] = self._counting[token - scored - drawn : token]
            sample += scored + drawn
            chunk_samples.append((scored, drawn))
        if spans:  # In order of their context, so that kernels can start on the longest.
            self._spans[decodes : decodes + len(spans)] = [span[1:] for span in sorted(spans)]
        return token, decodes + len(spans), chunk_samples

    def _sampling_inputs(
        self, rows: NDArray[np.integer], positions: NDArray[np.integer], chunks: list[tuple[int, int]], sample: int
    ) -> NDArray[np.float32]:
        sampling: NDArray[np.float32] = self._options[rows]
        if sampling[:, fields.TEMPERATURE].any():
            sampling[:, fields.DRAW] = draws(self._keys[rows], positions)
        for scored, drawn in chunks:
            if scored:
                sampling[sample : sample + scored, [fields.GIVEN, fields.WANTS_LOGPROB, fields.ADJUSTED]] = 1, 1, 0
            sample += scored + drawn
        for row in self._too_short:  # The end tokens follow the biases in the table, and count until then.
            admission = self._admissions[row]
            shortest = len(admission.tokens) - admission.generated + admission.options.min_tokens
            sampling[(rows == row) & (positions + 1 < shortest), fields.BIASES] += len(admission.rules.eos_token_ids)
        return sampling

    def _update_tables(self, step: Step, drafts: Mapping[int, list[int]]) -> None:
        width = self._tables.shape[1]
        changes = {
            row * width + self._blocks_at + group * self._group_width + index: block
            for row, group, index, block in step.blocks
        }
        for row, drafted in drafts.items():
            changes.update(enumerate(drafted, row * width + self.computed.item(row) + 1))
        for admission in step.new_requests:
            biases, start = self._admit(admission), admission.row * width
            first = 0 if self._options[admission.row, fields.ADJUSTED] else admission.computed  # Penalties read all.
            changes.update(enumerate(admission.tokens[first:], start + first))
            changes.update(enumerate(biases, start + self._biases_at))
        staged = self._device.stage(np.array([list(changes), list(changes.values())], np.int64))
        places, values = staged.to(self._device.where, non_blocking=True)
        self._tables.view(-1).index_copy_(0, places, values.int())

    def _admit(self, admission: NewRequest) -> list[int]:
        """Returns the row's bias table."""
        row, options = admission.row, admission.options
        self._admissions[row], self.computed[row] = admission, admission.computed
        self._keys[row] = stream_key(options.seed, admission.choice)
        biases = list(options.logit_bias.items())
        self._too_short.discard(row)
        if options.min_tokens > admission.generated:
            self._too_short.add(row)
            biases += [(token, -math.inf) for token in admission.rules.eos_token_ids]
        masked = Constraint.needed(admission)
        penalties = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        values = {
            fields.TEMPERATURE: options.temperature if options.temperature >= GREEDY_BELOW else 0,
            fields.TOP_K: options.top_k,
            fields.TOP_P: options.top_p,
            fields.MIN_P: options.min_p,
            fields.WANTS_LOGPROB: options.logprobs,
            fields.TOP_LOGPROBS: options.top_logprobs,
            fields.ADJUSTED: bool(penalties or biases or masked),
            fields.REPETITION: options.repetition_penalty,
            fields.PRESENCE: options.presence_penalty,
            fields.FREQUENCY: options.frequency_penalty,
            fields.PROMPT_LENGTH: len(admission.tokens) - admission.generated,
            fields.BIASES: len(options.logit_bias),
            fields.MASKED: masked,
        }
        self._options[row, list(values)] = list(values.values())
        return [word for token, bias in biases for word in (token, int(np.float32(bias).view(np.int32)))]
