"""The decoder as a `PoolingModel`: a prompt's last token stands for it. Chunked prefill and prefix caching apply."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chairlift.engine.messages import Capacity, Step
from chairlift.engine.model.model import Model
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.recorded_model import shared_buffers, smallest_bucket
from chairlift.kernels.interface import Replay, Rows


class PoolingDecoder:
    """A reranker's model has a head with one output, and an embedder's has none."""

    def __init__(self, model: Model, capacity: Capacity, vocabulary: int) -> None:
        kernels = model.kernels
        self._model = model
        self._inputs = InputBatch(kernels.device, capacity, vocabulary, model.span_tokens)
        self._token_buffers = shared_buffers(kernels, capacity.max_num_batched_tokens)
        self._sample_buffers = shared_buffers(kernels, capacity.max_samples)
        self._buckets = kernels.buckets(capacity.max_num_batched_tokens)
        self._forwards: dict[int, Replay] = {}
        self._outputs: dict[int, Tensor] = {}  # By bucket, as the recordings are.

    def rehearse(self, caches: list[Tensor], draft_caches: Sequence[Tensor]) -> None:
        """As `ModelRunner.rehearse`."""
        self._record(caches, self._buckets[-1])

    def record(self, caches: list[Tensor]) -> None:
        self._forwards = {bucket: self._record(caches, bucket) for bucket in reversed(self._buckets)}

    def load(self, step: Step) -> list[int]:
        return [chunk for chunk, samples in enumerate(self._inputs.load(step).chunk_samples) if samples.drawn]

    def forward(self) -> Tensor:
        bucket = smallest_bucket(self._buckets, self._inputs.tokens)
        self._forwards[bucket]()
        return self._outputs[bucket]

    def _record(self, caches: list[Tensor], tokens: int) -> Replay:
        model = self._model
        batch = self._inputs.batch(tokens, has_prompts=True)

        def forward() -> None:
            embeddings = model.decoder.embed(batch, self._token_buffers)
            hidden = model.decoder.forward(embeddings, batch, caches, self._token_buffers, self._sample_buffers)
            if model.head:
                output = Rows(self._sample_buffers("score", 1, torch.float32)[:tokens], batch.sample_count)
                model.head.forward(hidden, output)
            else:
                output = hidden.normalised()
            self._outputs[tokens] = output.data

        return model.kernels.record(forward)
