"""The model and the sampler, recorded once for each bucket of sizes and then replayed: CUDA graphs, on a GPU."""

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from chairlift.engine.messages import Capacity
from chairlift.engine.model.context import Allocator
from chairlift.engine.model.model import Model
from chairlift.kernels import fields
from chairlift.kernels.interface import Batch, Kernels, Replay, Rows


class RecordedModel:
    """Owns the activations, the logits and the sampler's output. All recordings share them."""

    def __init__(self, model: Model, batch: Callable[[int, bool], Batch], capacity: Capacity, vocabulary: int) -> None:
        """`batch` gives the inputs for a bucket of tokens, with or without prompts."""
        tokens = capacity.max_num_batched_tokens
        samples = capacity.max_samples
        kernels = model.kernels
        self._model = model
        self._batch = batch
        self._token_buffers = shared_buffers(kernels, tokens)
        self._sample_buffers = shared_buffers(kernels, samples)
        self._logits = kernels.matrix(samples, vocabulary, torch.float32)
        self._token_buckets = kernels.buckets(tokens)
        self._sample_buckets = kernels.buckets(samples)
        # By bucket:
        self._hybrid_forwards: dict[int, Replay] = {}  # For steps with prompt chunks or drafts.
        self._decode_forwards: dict[int, Replay] = {}
        self._samplers: dict[int, Replay] = {}
        self.whole_batch = batch(tokens, True)
        self.output = kernels.device.zeros((samples, fields.OUTPUTS), torch.float32)

    def rehearse(self, caches: list[Tensor]) -> None:
        """Record only the largest step. Whatever memory recordings need is then taken, and the rest can be measured."""
        self._record_forward(caches, self._token_buckets[-1], has_prompts=True)
        self._record_sampler(self._sample_buckets[-1])

    def record(self, caches: list[Tensor]) -> None:
        """Record every bucket, largest first, so that the others fit in the memory that it took."""
        for bucket in reversed(self._token_buckets):
            self._hybrid_forwards[bucket] = self._record_forward(caches, bucket, has_prompts=True)
        for bucket in reversed(self._sample_buckets):
            self._decode_forwards[bucket] = self._record_forward(caches, bucket, has_prompts=False)
            self._samplers[bucket] = self._record_sampler(bucket)

    def forward(self, tokens: int, has_spans: bool, meanwhile: Callable[[], None] | None) -> None:
        """`meanwhile` is called once the work has been started."""
        if has_spans:
            self._hybrid_forwards[smallest_bucket(self._token_buckets, tokens)](meanwhile)
        else:
            self._decode_forwards[smallest_bucket(self._sample_buckets, tokens)](meanwhile)

    def sample(self, samples: int) -> None:
        self._samplers[smallest_bucket(self._sample_buckets, samples)]()

    def _record_forward(self, caches: list[Tensor], tokens: int, has_prompts: bool) -> Replay:
        model = self._model
        batch = self._batch(tokens, has_prompts)
        logits = Rows(self._logits[:tokens], batch.sample_count)

        def forward() -> None:
            embeddings = model.decoder.embed(batch, self._token_buffers)
            hidden = model.decoder.forward(embeddings, batch, caches, self._token_buffers, self._sample_buffers)
            if model.head:
                model.head.forward(hidden, logits)

        return model.kernels.record(forward)

    def _record_sampler(self, samples: int) -> Replay:
        kernels = self._model.kernels
        logits = Rows(self._logits[:samples], self.whole_batch.sample_count)
        return kernels.record(lambda: kernels.sample(logits, self.whole_batch, self.output))


def shared_buffers(kernels: Kernels, rows: int) -> Allocator:
    @functools.cache
    def allocate(name: str, width: int, dtype: torch.dtype) -> Tensor:
        return kernels.matrix(rows, width, dtype)

    return allocate


def smallest_bucket(buckets: list[int], count: int) -> int:
    return buckets[bisect.bisect_left(buckets, count)]
