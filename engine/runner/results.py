"""Reads a step's result out of the sampler's output, and accepts the drafted tokens that it confirms."""

import itertools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.messages import Logprob, Step, StepResult
from chairlift.engine.runner.drafters.draft_model import TimedPass
from chairlift.engine.runner.drafts import DeviceDrafts, Drafts, count_equal
from chairlift.engine.runner.input_batch import EntrySamples, PreparedInputs
from chairlift.engine.runner.request_state import RequestState
from chairlift.engine.runner.step_marks import StepMarks
from chairlift.kernels import fields

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(slots=True)
class InFlightStep:
    """A step that the device has been given. Its entries are its decodes, then its chunks."""

    step: Step
    states: list[RequestState]  # For each entry. By the time of the result, the rows may have other holders.
    drafts: Drafts
    draft_passes: list[TimedPass]
    inputs: PreparedInputs
    output: NDArray[np.float32]  # [samples, fields.OUTPUTS], once the device has passed `marks.end`.
    waited: bool  # Whether drafts made the host wait for the step before.
    marks: StepMarks
    rejected: dict[int, int] = field(default_factory=dict)  # From `finish`: drafted tokens, by entry.

    def finish(self) -> StepResult:
        """Wait for the step, and add its tokens to the host's copy of each sequence."""
        result = self.marks.wait_for_result(self.step.number)
        for timed in self.draft_passes:
            result.draft_passes.append(timed.measured())
            result.idle_seconds -= result.draft_passes[-1].seconds
        self._read_output(result)
        for entry, state in enumerate(self.states):
            state.tokens.fromlist(result.tokens[entry])
            if state.failure:
                result.failures[state.request] = state.failure
                if entry not in result.broken:
                    result.broken.append(entry)
        return result

    def _read_output(self, result: StepResult) -> None:
        tokens: list[int] = self.output[:, fields.TOKEN].astype(np.int64).tolist()
        is_broken = np.isnan(self.output[:, fields.LOGPROB])
        wants_logprob = self.inputs.sampling[:, fields.WANTS_LOGPROB]
        if not self.inputs.has_spans and not np.logical_or(is_broken, wants_logprob).any():
            result.tokens = [[token] for token in tokens]
            return

        entries = self._accept_drafts(tokens, result) + self.inputs.chunk_samples
        for entry, (of_prompt, drawn) in enumerate(entries):
            result.tokens.append(tokens[drawn.start : drawn.stop])
            if any(is_broken[of_prompt.start : drawn.stop].tolist()):
                result.broken.append(entry)
            if of_prompt:
                result.prompt_logprobs[entry] = [self._logprob(sample) for sample in of_prompt]
                result.prompt_ranks[entry] = [int(self.output.item(sample, fields.RANK)) for sample in of_prompt]
            if drawn and wants_logprob[drawn.start]:
                result.logprobs[entry] = [self._logprob(sample) for sample in drawn]

    def _accept_drafts(self, tokens: list[int], result: StepResult) -> list[EntrySamples]:
        """For each decode. The sample after a drafted token counts if that token is what was drawn in its place."""
        drafts = self.drafts.read()
        plain_samples = itertools.count()
        entries = []
        for entry, row in enumerate(self.step.decodes):
            if row in drafts:
                drawn = self._accept_draft(entry, drafts[row], self.inputs.draft_samples[row], tokens, result)
            else:
                sample = next(plain_samples)
                drawn = range(sample, sample + 1)
            entries.append(EntrySamples(prompt_logprobs=drawn[:0], drawn=drawn))
        return entries

    def _accept_draft(
        self, entry: int, draft: list[int], samples: range, tokens: list[int], result: StepResult
    ) -> range:
        accepted = count_equal(draft, tokens[samples.start : samples.stop])
        result.draft_lengths[entry] = len(samples) - 1
        self.rejected[entry] = len(samples) - 1 - accepted
        if isinstance(self.drafts, DeviceDrafts):  # Each of its tokens is a guess of the draft model.
            result.right_guesses += accepted
            result.wrong_guesses += 1 if accepted < len(draft) else 0
        end_tokens = self.states[entry].eos_token_ids
        last = next((offset for offset in range(accepted) if draft[offset] in end_tokens), accepted)
        return samples[: last + 1]

    def _logprob(self, sample: int) -> Logprob:
        top_count = int(self.inputs.sampling.item(sample, fields.TOP_LOGPROBS))
        values = self.output[sample, fields.LOGPROB : fields.TOP + 2 * top_count]
        logprob, *pairs = np.fmax(values, LOWEST_LOGPROB).tolist()
        return logprob, list(zip(map(int, pairs[::2]), pairs[1::2], strict=True))
