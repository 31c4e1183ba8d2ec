"""Speculative decoding for recurrent layers, whose state cannot be rewound after a rejection.

A forward pass therefore leaves the state of a sequence with drafts unchanged. Each layer saves its update's
inputs, which are far smaller than a state for each token. After sampling, the update is run over the accepted tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.decoder import RecurrentSublayer
from chairlift.engine.model.model import Model
from chairlift.engine.runner.flat_batch import FlatBatch
from chairlift.engine.runner.packed_inputs import upload
from chairlift.engine.runner.recordings import shared_buffers
from chairlift.kernels.interface import Replay, Rows


@dataclass(frozen=True)
class InputSavingSublayer:
    """Saves the state update's inputs for each token that gets logits. In a step with drafts, every token does."""

    layer: RecurrentSublayer
    inputs: list[Tensor]  # Each is [tokens, width]. To the kernels, such a matrix and its token count are `Rows`.

    needs_all_tokens: ClassVar[bool] = True  # The layer cannot skip the tokens whose logits are not needed.

    def forward(self, context: ForwardContext) -> None:
        batch = context.batch
        self.layer.forward(context)
        if batch.has_prompts:  # Some sequence may have several tokens: a prompt chunk, or drafts.
            for inputs, saved in zip(self.layer.state_inputs(context), self.inputs, strict=True):
                context.kernels.gather(inputs, batch.sample_at, Rows(saved[: len(batch.rows)], batch.sample_count))


class TentativeStates:
    """Holds the state updates that wait for verification, as their saved inputs.

    The runner must run `self.model`, a copy of the given model whose recurrent sublayers save their inputs.
    """

    _replay_state_update: Replay

    def __init__(self, model: Model, flat_batch: FlatBatch, max_tokens: int) -> None:
        kernels = model.kernels
        self._kernels = kernels
        self._layers: list[InputSavingSublayer] = []
        stages = list(model.decoder.stages)
        for index, stage in enumerate(stages):
            if isinstance(layer := stage.sublayer, RecurrentSublayer):
                inputs = [kernels.matrix(max_tokens, width, kernels.dtype) for width in layer.state_input_widths]
                self._layers.append(InputSavingSublayer(layer, inputs))
                stages[index] = replace(stage, sublayer=self._layers[-1])
        self.model = replace(model, decoder=replace(model.decoder, stages=stages))

        run_count = kernels.device.zeros((1,), torch.int32)
        runs = kernels.device.zeros((max_tokens, 2), torch.int32)  # Each sequence's first token and token count.
        batch = flat_batch.batch(max_tokens, has_prompts=True)
        # Only "kept" runs write their new state to the cache, and here all runs do.
        self._batch = replace(batch, runs=runs, run_count=run_count, kept_run_count=run_count)
        self._buffers = shared_buffers(kernels, max_tokens)

    def record(self, caches: list[Tensor]) -> None:
        """Capture the state update's kernels, as a CUDA graph on a GPU, for `commit` to replay."""

        def advance_states() -> None:
            for saver in self._layers:
                inputs = [Rows(buffer, self._batch.token_count) for buffer in saver.inputs]
                saver.layer.advance_state(self._kernels, inputs, self._batch, caches, self._buffers)

        self._replay_state_update = self._kernels.record(advance_states)

    def commit(self, samples: Mapping[int, range], accepted: Tensor) -> None:
        """Advance each drafting sequence's state by its last token and its accepted drafts.

        `samples` maps each one's batch row to the indices of its logits, and `accepted` counts its accepted drafts.
        """
        first_tokens = np.array([row_samples.start for row_samples in samples.values()], np.int32)
        runs = torch.stack([upload(self._kernels.device, first_tokens), 1 + accepted], dim=1)
        self._batch.runs[: len(runs)].copy_(runs)
        self._batch.run_count.fill_(len(runs))
        self._replay_state_update()
