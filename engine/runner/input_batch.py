"""Turns a step into the model's inputs: plain decodes, then sequences that verify drafts, then prompt chunks."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.messages import Capacity, NewRequest, Step
from chairlift.engine.runner.flat_batch import FlatBatch
from chairlift.engine.runner.row_tables import RowTables
from chairlift.engine.runner.sampling_options import SamplingOptions, bias_entries, request_prompt_logprobs
from chairlift.kernels.devices import Device


class PromptExtent(NamedTuple):
    length: int
    logprobs_from: int  # The first position that reports a prompt log-probability. It equals `length` if none does.


class SequenceSamples(NamedTuple):
    """One sequence's samples in a step, as indices. A sample is a token whose logits are computed."""

    prompt_logprobs: range  # The samples that give the log-probabilities of the prompt's own tokens.
    drawn: range  # The samples that draw new tokens.


class PreparedInputs(NamedTuple):
    """What the host remembers of a step, to run it and to read its result."""

    tokens: int
    has_chunks_or_drafts: bool  # False if the step has only plain decodes.
    sample_rows: NDArray[np.integer]  # [samples]: the row that each sample belongs to.
    sampling: NDArray[np.float32]  # [samples, fields.INPUTS]
    draft_samples: dict[int, range]  # For each row with a draft: the samples at its last token and its drafted tokens.
    chunk_samples: list[SequenceSamples]


class InputBatch(FlatBatch):
    """Each sequence has a row, with its tokens, blocks and biases on the device, and its length and options here.

    The sampler appends to the tokens on the device, so a step can be prepared before the previous step has ended.
    """

    def __init__(self, device: Device, capacity: Capacity, vocab_size: int, max_span_tokens: int) -> None:
        self.tables = RowTables(device, capacity)
        super().__init__(device, capacity, self.tables, vocab_size, max_span_tokens)
        self.sampling_options = SamplingOptions(capacity.max_num_seqs)
        self.computed = np.zeros(capacity.max_num_seqs, np.int32)  # Each row's length once the prepared steps have run.
        self._prompts: dict[int, PromptExtent] = {}  # The prompt in each row.
        self._has_draft_model = capacity.draft_cache is not None

    def load(self, step: Step) -> PreparedInputs:
        """Add the step's requests and blocks, and prepare the step without drafts."""
        for new in step.new_requests:
            self.add_request(new)
        self.tables.set_blocks(step.blocks)
        return self.prepare(step)

    def add_request(self, new: NewRequest) -> None:
        length = len(new.tokens)
        self.computed[new.row] = new.computed
        logprobs_from = length if new.prompt_logprobs_from is None else new.prompt_logprobs_from
        self._prompts[new.row] = PromptExtent(length, logprobs_from)
        self.sampling_options.set_row(new)
        adjusts_logits = self.sampling_options.adjusts_logits(new.row)
        if adjusts_logits:
            self.tables.write_biases(new.row, *bias_entries(new))
        # Cached tokens need not be sent, unless penalties or a draft model will read them.
        first_sent = 0 if adjusts_logits or self._has_draft_model else new.computed
        self.tables.write_prompt(new.row, first_sent, new.tokens[first_sent:])

    def prepare(self, step: Step, draft_lengths: Mapping[int, int] = MappingProxyType({})) -> PreparedInputs:
        """Send the step to the device. Drafted tokens count as computed until the drafter subtracts those rejected."""
        plain_decode_rows = [row for row in step.decodes if row not in draft_lengths] if draft_lengths else step.decodes
        rows = np.array(plain_decode_rows, np.intp)
        self.begin(rows, self.computed[rows])
        self.computed[rows] += 1
        draft_samples = {row: self._advance(row, 1 + length, 1 + length) for row, length in draft_lengths.items()}
        chunk_samples = [self._add_chunk(row, count) for row, count in step.chunks]

        sample_rows, positions = self.sample_rows_and_positions()
        sampling = self.sampling_options.for_samples(sample_rows, positions)
        for samples, _ in chunk_samples:
            if samples:
                request_prompt_logprobs(sampling[samples.start : samples.stop])
        # Drafts and chunks never share a step, so the runs with drafts are the last runs, as `send` requires.
        self.send(sampling, tentative_runs=len(draft_samples))
        return PreparedInputs(
            tokens=self.tokens,
            has_chunks_or_drafts=self.has_chunks_or_drafts,
            sample_rows=sample_rows,
            sampling=sampling,
            draft_samples=draft_samples,
            chunk_samples=chunk_samples,
        )

    def _add_chunk(self, row: int, count: int) -> SequenceSamples:
        prompt = self._prompts[row]
        start = self.computed.item(row)
        end = start + count
        drawn_count = 1 if end == prompt.length else 0
        logprob_count = max(0, end - drawn_count - max(start, prompt.logprobs_from))
        samples = self._advance(row, count, logprob_count + drawn_count)
        return SequenceSamples(prompt_logprobs=samples[:logprob_count], drawn=samples[logprob_count:])

    def _advance(self, row: int, tokens: int, samples: int) -> range:
        """Add the row's next tokens to the batch, as one run. Returns the indices of the run's samples."""
        position = self.computed.item(row)
        self.computed[row] = position + tokens
        return self.add_run(row, position, tokens, samples)
