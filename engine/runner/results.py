"""Reads a step's result out of the sampler's output, and accepts the drafted tokens that it confirms."""

import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.messages import Logprob, Step, StepResult
from chairlift.engine.runner.input_batch import Drafts, EntrySamples, PreparedInputs
from chairlift.engine.runner.request_state import RequestState
from chairlift.kernels import fields
from chairlift.kernels.devices import Mark

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(slots=True)
class InFlightStep:
    """A step that the device has been given. Its entries are its decodes, then its chunks."""

    step: Step
    states: list[RequestState]  # For each entry. By the time of the result, the rows may have other holders.
    drafts: Drafts
    inputs: PreparedInputs
    output: NDArray[np.float32]  # [samples, fields.OUTPUTS], once the device has passed `end`.
    waited: bool  # Whether drafts made the host wait for the step before.
    previous_end: Mark
    start: Mark
    end: Mark

    def finish(self) -> StepResult:
        """Wait for the step, and add its tokens to the host's copy of each sequence."""
        self.end.synchronize()
        result = StepResult(
            number=self.step.number,
            tokens=[],
            seconds=self.start.elapsed_time(self.end) / 1e3,
            idle_seconds=self.previous_end.elapsed_time(self.start) / 1e3,
            ended=time.time(),
        )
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

        result.drafted = sum(map(len, self.drafts.values()))
        entries = self._accepted_samples(tokens) + self.inputs.chunk_samples
        for entry, (of_prompt, drawn) in enumerate(entries):
            result.tokens.append(tokens[drawn.start : drawn.stop])
            if any(is_broken[of_prompt.start : drawn.stop].tolist()):
                result.broken.append(entry)
            if of_prompt:
                result.prompt_logprobs[entry] = [self._logprob(sample) for sample in of_prompt]
            if drawn and wants_logprob[drawn.start]:
                result.logprobs[entry] = [self._logprob(sample) for sample in drawn]

    def _accepted_samples(self, tokens: list[int]) -> list[EntrySamples]:
        """For each decode. The sample after a drafted token counts if that token is what was drawn in its place."""
        entries = []
        first = 0
        for row, state in zip(self.step.decodes, self.states, strict=False):
            draft = self.drafts.get(row, ())
            last = first
            for guess in draft:
                if guess != tokens[last] or guess in state.eos_token_ids:
                    break
                last += 1
            entries.append(EntrySamples(prompt_logprobs=range(first, first), drawn=range(first, last + 1)))
            first += 1 + len(draft)
        return entries

    def _logprob(self, sample: int) -> Logprob:
        top_count = int(self.inputs.sampling.item(sample, fields.TOP_LOGPROBS))
        values = self.output[sample, fields.LOGPROB : fields.TOP + 2 * top_count]
        logprob, *pairs = np.fmax(values, LOWEST_LOGPROB).tolist()
        return logprob, list(zip(map(int, pairs[::2]), pairs[1::2], strict=True))
