"""Runs steps: records the model once for each bucket of sizes, then replays it."""

import bisect
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.engine.messages import Step, StepResult
from chairlift.engine.model.batches import BatchBuffers, Loaded
from chairlift.engine.model.decoder import Decoder
from chairlift.kernels.devices import Mark
from chairlift.kernels.interface import Rows

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(frozen=True)
class Launched:
    """A step that the device has been given."""

    number: int
    loaded: Loaded
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    marks: tuple[Mark, Mark, Mark]  # The end of the step before, and this one's start and end.

    def done(self) -> bool:
        return self.marks[-1].query()

    def result(self) -> StepResult:
        _, samples, silent, wants_logprob = self.loaded
        tokens, values = self.tokens[:samples, None].tolist(), self.logprobs[:samples]
        entries: range | list[int] = range(samples)
        if silent:
            entries = [entry for entry in range(samples + len(silent)) if entry not in silent]
            for entry in silent:
                tokens.insert(entry, [])
        logprobs = {entries[i]: [max(LOWEST_LOGPROB, values.item(i))] for i in wants_logprob.nonzero()[0].tolist()}
        broken = [entries[i] for i in np.isnan(values).nonzero()[0].tolist()]
        before, start, end = self.marks
        seconds, idle_seconds = start.elapsed_time(end) / 1e3, before.elapsed_time(start) / 1e3
        return StepResult(self.number, tokens, logprobs, broken, seconds, idle_seconds, time.time())


class Runner:
    """Owns every buffer that a step touches. No step allocates, and `launch` does not wait for a GPU."""

    def __init__(self, decoder: Decoder, rows: int, tokens: int, positions: int) -> None:
        kernels, device = decoder.kernels, decoder.kernels.device
        self._decoder, self._kernels, self._device = decoder, kernels, device
        self._buffers = BatchBuffers(device, rows, tokens, positions, min(map(kernels.span_tokens, decoder.heads)))
        batch = self._buffers.batch(tokens, has_prompts=True)
        self._every = decoder.allocate(tokens, batch.token_count)
        self._sampled = decoder.allocate(rows, batch.sample_count)
        self._logits = kernels.matrix(rows, decoder.head.outputs, torch.float32)
        self._output = device.zeros((2, rows + -rows % 4), torch.int32)  # Tokens, and log-probabilities as their bits.
        self._hybrid_buckets, self._decode_buckets = kernels.buckets(tokens), kernels.buckets(rows)
        self._forwards: dict[tuple[int, bool], Callable[[], None]] = {}
        self._samplers: dict[int, Callable[[], None]] = {}
        self._last_end = device.mark()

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

    def launch(self, step: Step) -> Launched:
        before, start = self._last_end, self._device.mark()
        loaded = self._buffers.load(step)
        buckets = self._hybrid_buckets if step.chunks else self._decode_buckets
        self._forwards[fitting(buckets, loaded.tokens), bool(step.chunks)]()
        if loaded.samples:
            self._samplers[fitting(self._decode_buckets, loaded.samples)]()
        output = self._device.read_back(self._output)
        self._last_end = self._device.mark()
        return Launched(step.number, loaded, output[0], output[1].view(np.float32), (before, start, self._last_end))

    def _record_forward(self, caches: list[Tensor], tokens: int, has_prompts: bool) -> None:
        batch = self._buffers.batch(tokens, has_prompts)
        buffers = (
            self._every.first(tokens),
            self._sampled.first(tokens),
            Rows(self._logits[:tokens], batch.sample_count),
        )
        forward = functools.partial(self._decoder.forward, batch, caches, *buffers)
        self._forwards[tokens, has_prompts] = self._kernels.record(forward)

    def _record_sampler(self, samples: int) -> None:
        batch = self._buffers.batch(len(self._every.update.data), has_prompts=True)
        logits, logprobs = Rows(self._logits[:samples], batch.sample_count), self._output[1].view(torch.float32)
        sample = functools.partial(self._kernels.sample, logits, batch, self._output[0], logprobs)
        self._samplers[samples] = self._kernels.record(sample)


def fitting(buckets: list[int], count: int) -> int:
    return buckets[bisect.bisect_left(buckets, count)]
