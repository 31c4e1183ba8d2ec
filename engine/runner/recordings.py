"""The decoder and the sampler are recorded once, and then replayed. On a GPU, a recording is a CUDA graph."""

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from chairlift.engine.messages import Capacity
from chairlift.engine.model.context import Allocator
from chairlift.engine.model.decoder import HiddenStates
from chairlift.engine.model.model import Model
from chairlift.kernels import fields
from chairlift.kernels.interface import Batch, Kernels, Replay, Rows

# The end of a recorded forward pass. It turns the hidden states into logits, embeddings or scores.
OutputHead = Callable[[HiddenStates, Batch], Tensor]


class Recordings:
    """One piece of work, recorded for several batch sizes (buckets). A replay pads its rows to the next bucket."""

    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        self._kernels = kernels
        self._buckets = kernels.buckets(max_rows)
        self._replays: dict[int, Replay] = {}
        self._outputs: dict[int, Tensor] = {}

    def record(self, work: Callable[[int], Tensor], is_memory_trial: bool) -> None:
        """`work` takes a bucket and returns its output. The largest is recorded first, and the rest reuse its memory.

        A memory trial records only the largest bucket, and keeps no recording. It only allocates the memory that
        recordings need, so that what is left for the KV cache can be measured.
        """

        def run(bucket: int) -> None:
            self._outputs[bucket] = work(bucket)

        for bucket in reversed(self._buckets):
            replay = self._kernels.record(functools.partial(run, bucket))
            if is_memory_trial:
                return
            self._replays[bucket] = replay

    def replay(self, rows: int, host_work: Callable[[], None] | None = None) -> Tensor:
        """`host_work` is called while the device runs the recording."""
        bucket = self._buckets[bisect.bisect_left(self._buckets, rows)]
        if rows:  # A step may have work for the vision tower alone.
            self._replays[bucket](host_work)
        elif bucket not in self._outputs:  # Without CUDA graphs, Triton work has no output until its first replay.
            self._replays[bucket](None)
        return self._outputs[bucket]


class RecordedDecoder:
    """A decoder's forward pass. All its recordings share one set of buffers for the activations."""

    def __init__(
        self,
        model: Model,
        batch: Callable[[int, bool], Batch],
        readout: OutputHead,
        capacity: Capacity,
        generates: bool,
    ) -> None:
        """`batch(bucket, has_prompts)` gives the inputs. `generates` is False for a model that never decodes."""
        kernels = model.kernels
        self._decoder = model.decoder
        self._inputs_for_bucket = batch
        self._readout = readout
        self._generates = generates
        self._token_buffers = shared_buffers(kernels, capacity.max_num_batched_tokens)
        self._sample_buffers = shared_buffers(kernels, capacity.max_samples)
        self._mixed_passes = Recordings(kernels, capacity.max_num_batched_tokens)  # For prefill or draft tokens.
        self._decode_passes = Recordings(kernels, capacity.max_samples)

    def record(self, caches: list[Tensor], is_memory_trial: bool) -> None:
        def forward(bucket: int, has_prompts: bool) -> Tensor:
            batch = self._inputs_for_bucket(bucket, has_prompts)
            embeddings = self._decoder.embed(batch, self._token_buffers)
            hidden = self._decoder.forward(embeddings, batch, caches, self._token_buffers, self._sample_buffers)
            return self._readout(hidden, batch)

        self._mixed_passes.record(functools.partial(forward, has_prompts=True), is_memory_trial)
        if self._generates and not is_memory_trial:
            self._decode_passes.record(functools.partial(forward, has_prompts=False), is_memory_trial)

    def forward(self, tokens: int, has_chunks_or_drafts: bool, host_work: Callable[[], None] | None) -> Tensor:
        passes = self._mixed_passes if has_chunks_or_drafts else self._decode_passes
        return passes.replay(tokens, host_work)


class RecordedSampler:
    """Draws a token from each row of logits, and appends the token to its sequence on the device."""

    def __init__(self, model: Model, batch: Batch, capacity: Capacity, vocab_size: int) -> None:
        """`batch` is the model's inputs, for the largest bucket."""
        self.batch = batch
        self.output = model.kernels.device.zeros((capacity.max_samples, fields.OUTPUTS), torch.float32)
        self._model = model
        self.logits = model.kernels.matrix(capacity.max_samples, vocab_size, torch.float32)
        self._recordings = Recordings(model.kernels, capacity.max_samples)

    def compute_logits(self, hidden: HiddenStates, batch: Batch) -> Tensor:
        """The `OutputHead` that ends a forward pass by writing its logits to this sampler's buffer."""
        if self._model.head:
            self._model.head.forward(hidden, Rows(self.logits[: len(batch.rows)], batch.sample_count))
        return self.logits

    def record(self, is_memory_trial: bool) -> None:
        def sample(bucket: int) -> Tensor:
            self._model.kernels.sample(Rows(self.logits[:bucket], self.batch.sample_count), self.batch, self.output)
            return self.output

        self._recordings.record(sample, is_memory_trial)

    def sample(self, samples: int) -> Tensor:
        """Returns [samples, fields.OUTPUTS]."""
        if samples:
            self._recordings.replay(samples)
        return self.output[:samples]


def shared_buffers(kernels: Kernels, rows: int) -> Allocator:
    """An allocator that returns the same buffer whenever it is asked for the same name, width and type."""

    @functools.cache
    def allocate(name: str, width: int, dtype: torch.dtype) -> Tensor:
        return kernels.matrix(rows, width, dtype)

    return allocate
