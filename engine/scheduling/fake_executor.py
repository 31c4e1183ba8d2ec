"""An executor without a model, for measuring and simulating everything else."""

from chairlift.engine.messages import Step, StepResult


class FakeExecutor:
    """Answers each step at once, with the same token for every row that samples."""

    def __init__(self, token: int) -> None:
        self._sampled = [token]
        self._prompt_left: dict[int, int] = {}

    def run(self, step: Step, seconds: float, idle_seconds: float, ended: float) -> StepResult:
        for new in step.new_requests:
            self._prompt_left[new.row] = len(new.tokens) - new.computed
        tokens = [self._sampled] * len(step.decodes)
        for row, count in step.chunks:
            self._prompt_left[row] -= count
            tokens.append([] if self._prompt_left[row] else self._sampled)
        return StepResult(step.number, tokens, seconds, idle_seconds, ended)
