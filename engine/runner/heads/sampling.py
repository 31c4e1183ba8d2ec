"""The `Head` of a model that generates. It fills token masks, samples, and reads back tokens and log-probabilities.

A sample is a position whose logits are computed, and its mask lists the allowed tokens. A row is one running sequence.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from chairlift.engine.messages import Logprob, StepResult
from chairlift.engine.runner.in_flight import InFlightStep, RequestState
from chairlift.engine.runner.input_batch import InputBatch, PreparedInputs, SequenceSamples
from chairlift.engine.runner.masks import MaskTask, fill_masks
from chairlift.engine.runner.recordings import RecordedSampler
from chairlift.engine.runner.speculation.drafter import Drafts
from chairlift.engine.weights.tensor_parallel import Ranks
from chairlift.kernels import fields

MIN_LOGPROB = -9999.0  # JSON has no infinity.


class SamplingHead:
    """Under tensor parallelism, only the first rank samples, and it sends its tokens to the other ranks."""

    def __init__(self, sampler: RecordedSampler, batch: InputBatch, ranks: Ranks | None) -> None:
        self._sampler = sampler
        self._batch = batch
        self._ranks = ranks
        self._is_sampling_rank = ranks is None or ranks.rank == 0

    def record(self, is_memory_trial: bool) -> None:
        """Capture the sampler's kernels for replay. A memory trial only measures how much memory that takes."""
        self._sampler.record(is_memory_trial)

    def work_during_forward(
        self, inputs: PreparedInputs, drafts: Drafts, states: Mapping[int, RequestState], wait: Callable[[], None]
    ) -> Callable[[], None] | None:
        """Masks need the previous step's tokens, so they are filled during the forward pass, which hides the delay."""
        if not (self._is_sampling_rank and inputs.sampling[:, fields.MASKED].any()):
            return None

        def wait_and_fill_masks() -> None:
            wait()  # For the previous step's tokens.
            self._fill_masks(inputs, drafts.read(), states)

        return wait_and_fill_masks

    def run(self, model_output: Tensor, inputs: PreparedInputs) -> Tensor:
        """`model_output` is unused: the forward pass has written the logits straight into the sampler's own buffer."""
        sample_count = len(inputs.sample_rows)
        output = self._sampler.sample(sample_count) if self._is_sampling_rank else self._sampler.output[:sample_count]
        if self._ranks and sample_count:
            self._ranks.broadcast(output)
            if not self._is_sampling_rank:
                self._append_tokens(output)
        return output

    def read(self, in_flight: InFlightStep, accepted_samples: Mapping[int, range], result: StepResult) -> None:
        output = in_flight.output
        inputs = in_flight.inputs
        tokens: list[int] = output[:, fields.TOKEN].astype(np.int64).tolist()
        has_no_token = np.isnan(output[:, fields.LOGPROB])  # The sampler writes NaN if it could draw nothing.
        wants_logprob = inputs.sampling[:, fields.WANTS_LOGPROB]
        if not inputs.has_chunks_or_drafts and not np.logical_or(has_no_token, wants_logprob).any():  # The fast path.
            result.tokens = [[token] for token in tokens]
            return

        samples_by_sequence = decode_samples(in_flight.step.decodes, accepted_samples) + inputs.chunk_samples
        for index, (prompt_samples, drawn) in enumerate(samples_by_sequence):
            result.tokens.append(tokens[drawn.start : drawn.stop])
            if any(has_no_token[prompt_samples.start : drawn.stop].tolist()):
                result.broken.append(index)  # The sequence could not sample a token.
            if prompt_samples:
                result.prompt_logprobs[index] = [read_logprob(in_flight, sample) for sample in prompt_samples]
                result.prompt_ranks[index] = [int(output.item(sample, fields.RANK)) for sample in prompt_samples]
            if drawn and wants_logprob[drawn.start]:
                result.logprobs[index] = [read_logprob(in_flight, sample) for sample in drawn]

    def _fill_masks(
        self, inputs: PreparedInputs, drafted: Mapping[int, list[int]], states: Mapping[int, RequestState]
    ) -> None:
        is_masked = np.logical_and(inputs.sampling[:, fields.MASKED], inputs.sampling[:, fields.ADJUSTED])
        tasks = []
        for sample in np.flatnonzero(is_masked).tolist():
            row = inputs.sample_rows.item(sample)
            draft = drafted[row][: inputs.draft_samples[row].index(sample)] if row in drafted else []
            tasks.append(MaskTask(states[row], draft, self._batch.masks[sample]))
        fill_masks(tasks)
        self._batch.send_masks()

    def _append_tokens(self, output: Tensor) -> None:
        """Append the first rank's tokens to this rank's token history of each sequence, as the sampler would have."""
        batch = self._sampler.batch
        sample_at = batch.sample_at[: len(output)]
        batch.token_table[batch.rows[sample_at], batch.positions[sample_at] + 1] = output[:, fields.TOKEN].int()


def decode_samples(rows: list[int], accepted_samples: Mapping[int, range]) -> list[SequenceSamples]:
    """Each decoding row's indices into the sampler's output. Rows without a draft come first, with one index each."""
    plain_samples = (range(sample, sample + 1) for sample in itertools.count())
    drawn = [accepted_samples.get(row) or next(plain_samples) for row in rows]
    return [SequenceSamples(prompt_logprobs=samples[:0], drawn=samples) for samples in drawn]


def read_logprob(in_flight: InFlightStep, sample: int) -> Logprob:
    top_count = int(in_flight.inputs.sampling.item(sample, fields.TOP_LOGPROBS))
    values = in_flight.output[sample, fields.LOGPROB : fields.TOP + 2 * top_count]
    logprob, *ids_and_logprobs = np.fmax(values, MIN_LOGPROB).tolist()
    return logprob, list(zip(map(int, ids_and_logprobs[::2]), ids_and_logprobs[1::2], strict=True))
