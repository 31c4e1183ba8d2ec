"""An executor without a model, for benchmarks and simulations. It answers at once, always with the same token."""

from chairlift.engine.messages import Step, StepResult


class FakeExecutor:
    def __init__(self, token: int) -> None:
        self._sampled_tokens = [token]
        self._uncomputed_tokens: dict[int, int] = {}  # How many prompt tokens are left, by the request's batch row.

    def run(self, step: Step, seconds: float, idle_seconds: float, ended: float) -> StepResult:
        for new in step.new_requests:
            self._uncomputed_tokens[new.row] = len(new.tokens) - new.computed
        tokens = [self._sampled_tokens] * len(step.decodes)
        for row, count in step.chunks:
            self._uncomputed_tokens[row] -= count
            tokens.append([] if self._uncomputed_tokens[row] else self._sampled_tokens)
        return StepResult(step.number, tokens, seconds, idle_seconds, ended)
