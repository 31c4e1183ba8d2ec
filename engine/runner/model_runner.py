"""Runs steps: records the model once for each bucket of sizes, then replays it."""

import bisect
import functools
from collections import deque

import torch
from torch import Tensor

from chairlift.engine.messages import Capacity, NewRequest, Step, StepResult
from chairlift.engine.model.model import Model
from chairlift.engine.runner.drafters import NgramDrafter
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.input_batch import InputBatch, PreparedInputs
from chairlift.engine.runner.results import InFlightStep, RequestState
from chairlift.kernels import fields
from chairlift.kernels.interface import Replay, Rows

WORTH_A_WAIT = (0.5, 0.5)  # Floors for a draft that is good enough to let a GPU stand idle for.


class ModelRunner:
    """Owns every buffer that a step touches. Only a step with drafts or constrained rows waits for the one before."""

    def __init__(self, model: Model, capacity: Capacity, vocabulary: int, grammars: Grammars) -> None:
        self.kernels, self.grammars = model.kernels, grammars
        self._model, self._device = model, model.kernels.device
        tokens, samples = capacity.max_num_batched_tokens, capacity.max_samples
        self._buffers = InputBatch(self._device, capacity, vocabulary, model.span_tokens)
        self._whole = self._buffers.batch(tokens, has_prompts=True)
        self._every = functools.cache(lambda _, width, dtype: self.kernels.matrix(tokens, width, dtype))
        self._sampled = functools.cache(lambda _, width, dtype: self.kernels.matrix(samples, width, dtype))
        self._logits = self.kernels.matrix(samples, vocabulary, torch.float32)
        self._output = self._device.zeros((samples, fields.OUTPUTS), torch.float32)
        self._hybrid_buckets, self._decode_buckets = self.kernels.buckets(tokens), self.kernels.buckets(samples)
        self._forwards: dict[tuple[int, bool], Replay] = {}
        self._samplers: dict[int, Replay] = {}
        self._occupants: dict[int, RequestState] = {}
        self._launched: deque[InFlightStep] = deque()
        self._results: list[StepResult] = []
        self._last_end = self._device.mark()

    def rehearse(self, caches: list[Tensor]) -> None:
        """Record only the largest step. Whatever memory recordings need is then taken, and the rest can be measured."""
        self._record_forward(caches, self._hybrid_buckets[-1], has_prompts=True)
        self._record_sampler(self._decode_buckets[-1])

    def record(self, caches: list[Tensor]) -> None:
        """Record every bucket, largest first, so that the others fit in the memory that it took."""
        for bucket in reversed(self._hybrid_buckets):
            self._record_forward(caches, bucket, has_prompts=True)
        for bucket in reversed(self._decode_buckets):
            self._record_forward(caches, bucket, has_prompts=False)
            self._record_sampler(bucket)

    @property
    def busy(self) -> bool:
        return bool(self._launched)

    def launch(self, step: Step) -> None:
        drafts = self._draft(step)
        before, start = self._last_end, self._device.mark()
        for admission in step.new_requests:
            self._occupants[admission.row] = self._occupant(admission)
        occupants = [self._occupants[row] for row in (*step.decodes, *(row for row, _ in step.chunks))]
        loaded = self._buffers.load(step, drafts)
        samples, constrained = len(loaded.sampling), loaded.sampling[:, fields.MASKED].any()
        buckets = self._hybrid_buckets if step.chunks else self._decode_buckets
        forward = self._forwards[fitting(buckets, loaded.tokens), bool(step.chunks)]
        forward(functools.partial(self._fill_masks, loaded) if constrained else None)
        if samples:
            self._sample(loaded)
        output = self._device.read_back(self._output[:samples])
        self._last_end = self._device.mark()
        self._launched.append(InFlightStep(step, occupants, drafts, loaded, output, (before, start, self._last_end)))

    def collect(self, wait: bool = False) -> list[StepResult]:
        """The results that are ready, in order."""
        self._settle(wait)
        results, self._results = self._results, []
        return results

    def _sample(self, loaded: PreparedInputs) -> None:
        self._samplers[fitting(self._decode_buckets, len(loaded.sampling))]()

    def _settle(self, wait: bool) -> None:
        """Bring the host's copy of each sequence up to date."""
        while self._launched and (wait or self._launched[0].marks[-1].query()):
            launched = self._launched.popleft()
            launched.marks[-1].synchronize()
            self._results.append(result := launched.read())
            for occupant, tokens in zip(launched.occupants, result.tokens, strict=True):
                occupant.tokens += tokens
            for row in launched.drafts:
                self._buffers.computed[row] = len(self._occupants[row].tokens) - 1

    def _draft(self, step: Step) -> dict[int, list[int]]:
        """Drafting needs the last tokens, and the step after a draft needs to know how much of it stood."""
        granted = [(row, self._occupants[row], grant) for row, grant in step.draft_budget.items()]
        if self._launched:
            promising = (each.drafter and each.drafter.draft(each.tokens, WORTH_A_WAIT) for _, each, _ in granted)
            self._settle(wait=bool(self._launched[-1].drafts) or any(promising))
        return {
            row: drafted
            for row, each, grant in ([] if self._launched else granted)
            if each.drafter and (drafted := each.drafter.draft(each.tokens, step.min_acceptance[:grant]))
        }

    def _occupant(self, admission: NewRequest) -> RequestState:
        constraint = self.grammars.constraint_for(admission)
        return RequestState(
            admission.tokens.copy(), admission.rules.eos_token_ids, constraint, None if constraint else NgramDrafter()
        )

    def _fill_masks(self, loaded: PreparedInputs) -> None:
        self._settle(wait=True)
        for sample in (loaded.sampling[:, fields.MASKED] * loaded.sampling[:, fields.ADJUSTED]).nonzero()[0].tolist():
            occupant = self._occupants[loaded.rows.item(sample)]
            if occupant.constraint:
                occupant.constraint.fill(occupant.tokens, self._buffers.masks[sample])
        self._buffers.send_masks(len(loaded.sampling))

    def _record_forward(self, caches: list[Tensor], tokens: int, has_prompts: bool) -> None:
        batch, logits = self._buffers.batch(tokens, has_prompts), Rows(self._logits[:tokens], self._whole.sample_count)

        def forward() -> None:
            hidden = self._model.decoder.forward(batch, caches, self._every, self._sampled)
            if self._model.head:
                self._model.head.forward(hidden, logits)

        self._forwards[tokens, has_prompts] = self.kernels.record(forward)

    def _record_sampler(self, samples: int) -> None:
        logits = Rows(self._logits[:samples], self._whole.sample_count)
        self._samplers[samples] = self.kernels.record(lambda: self.kernels.sample(logits, self._whole, self._output))


def fitting(buckets: list[int], count: int) -> int:
    return buckets[bisect.bisect_left(buckets, count)]
