"""The model runner of one rank, under tensor parallelism."""

from typing import Any

from chairlift.engine.runner.input_batch import PreparedInputs
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.weights.tensor_parallel import Ranks
from chairlift.kernels import fields


class ShardedRunner(ModelRunner):
    """The first rank samples, and the others take its tokens."""

    def __init__(self, ranks: Ranks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks

    def _sample(self, loaded: PreparedInputs) -> None:
        batch, output = self._whole, self._output[: len(loaded.sampling)]
        if self._model.head:
            super()._sample(loaded)
        self._ranks.broadcast(output)
        if not self._model.head:
            at = batch.sample_at[: len(output)]
            batch.token_table[batch.rows[at], batch.positions[at] + 1] = output[:, fields.TOKEN].int()

    def _fill_masks(self, loaded: PreparedInputs) -> None:
        if self._model.head:
            super()._fill_masks(loaded)
