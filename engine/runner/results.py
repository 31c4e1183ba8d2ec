"""Reads a step's result out of the sampler's output, and accepts the drafts that it confirms."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.messages import Logprob, Step, StepResult
from chairlift.engine.runner.constraint import Constraint
from chairlift.engine.runner.drafters import Drafter
from chairlift.engine.runner.input_batch import PreparedInputs
from chairlift.kernels import fields
from chairlift.kernels.devices import Mark

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(slots=True)
class RequestState:
    """A row's sequence, as far as results have shown it to the host."""

    tokens: list[int]
    eos_token_ids: list[int]
    constraint: Constraint | None
    drafter: Drafter | None


@dataclass(frozen=True)
class InFlightStep:
    """A step that the device has been given."""

    step: Step
    occupants: list[RequestState]  # For each decode, then each chunk.
    drafts: Mapping[int, list[int]]
    loaded: PreparedInputs
    output: NDArray[np.float32]  # [samples, fields.OUTPUTS]
    marks: tuple[Mark, Mark, Mark]  # The end of the step before, and this one's start and end.

    def read(self) -> StepResult:
        before, start, end = self.marks
        drawn: list[int] = self.output[:, fields.TOKEN].astype(np.int64).tolist()
        seconds, idle_seconds = start.elapsed_time(end) / 1e3, before.elapsed_time(start) / 1e3
        result = StepResult(self.step.number, [], seconds, idle_seconds, time.time())
        broken = np.isnan(self.output[:, fields.LOGPROB])
        wanted = self.loaded.sampling[:, fields.WANTS_LOGPROB]
        if not (self.drafts or self.step.chunks or (broken + wanted).any()):
            result.tokens = [[token] for token in drawn]
            return result

        result.drafted = sum(map(len, self.drafts.values()))
        for entry, (scored, kept) in enumerate(self._entries(drawn)):
            result.tokens.append(drawn[kept.start : kept.stop])
            if any(broken[scored.start : kept.stop].tolist()):
                result.broken.append(entry)
            if scored:
                result.prompt_logprobs[entry] = list(map(self._score, scored))
            if kept and wanted[kept.start]:
                result.logprobs[entry] = list(map(self._score, kept))
        return result

    def _entries(self, drawn: list[int]) -> list[tuple[range, range]]:
        """Each entry's samples: those that score its prompt, and those whose tokens it keeps."""
        entries, sample = [], 0
        for row, occupant in zip(self.step.decodes, self.occupants, strict=False):
            drafted, kept = self.drafts.get(row, ()), 1
            for guess in drafted:  # A sample counts if the tokens before it are what was drawn there.
                if guess != drawn[sample + kept - 1] or guess in occupant.eos_token_ids:
                    break
                kept += 1
            entries.append((range(sample, sample), range(sample, sample + kept)))
            sample += 1 + len(drafted)
        for scored, draws in self.loaded.chunk_samples:
            entries.append((range(sample, sample + scored), range(sample + scored, sample + scored + draws)))
            sample += scored + draws
        return entries

    def _score(self, sample: int) -> Logprob:
        end = fields.TOP + 2 * int(self.loaded.sampling.item(sample, fields.TOP_LOGPROBS))
        logprob, *pairs = np.fmax(self.output[sample, fields.LOGPROB : end], LOWEST_LOGPROB).tolist()
        return logprob, list(zip(map(int, pairs[::2]), pairs[1::2], strict=True))
