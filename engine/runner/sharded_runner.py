"""The model runner of one rank, under tensor parallelism."""

from chairlift.engine.messages import Capacity
from chairlift.engine.model.model import Model
from chairlift.engine.runner.drafters.interface import Drafter
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.input_batch import PreparedInputs
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.weights.tensor_parallel import Ranks
from chairlift.kernels import fields


class ShardedRunner(ModelRunner):
    """The first rank samples, and the others take its tokens."""

    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        vocabulary: int,
        grammars: Grammars,
        drafter: Drafter | None,
        ranks: Ranks,
    ) -> None:
        super().__init__(model, capacity, vocabulary, grammars, drafter)
        self._ranks = ranks

    def _sample(self, samples: int) -> None:
        output = self._recorded.output[:samples]
        if self._ranks.rank == 0:
            super()._sample(samples)
            self._ranks.broadcast(output)
            return
        self._ranks.broadcast(output)
        batch = self._recorded.whole_batch
        sample_at = batch.sample_at[:samples]
        batch.token_table[batch.rows[sample_at], batch.positions[sample_at] + 1] = output[:, fields.TOKEN].int()

    def _fill_masks(self, inputs: PreparedInputs) -> None:
        if self._ranks.rank == 0:
            super()._fill_masks(inputs)
