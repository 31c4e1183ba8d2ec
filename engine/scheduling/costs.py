"""What a step costs: a small linear model, fitted to the steps that have run."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

KNEES = (3, 7, 15, 31, 128)  # Token counts past which each further token may cost more.


class Work(NamedTuple):
    """The sizes that a step's time depends on."""

    tokens: int = 0
    rows: int = 0
    context: int = 0  # Cached positions that are read, summed over rows.
    pairs: int = 0  # Of a prompt token and a position that it attends to.

    def with_chunk(self, start: int, count: int) -> "Work":
        """With `count` prompt tokens of one sequence, from position `start`."""
        pairs = count * start + count * (count + 1) // 2
        return Work(self.tokens + count, self.rows + 1, self.context + start + count, self.pairs + pairs)

    def with_drafts(self, count: int) -> "Work":
        """Each drafted token is computed as one more decode."""
        context = self.context + self.context * count // self.rows
        return Work(self.tokens + count, self.rows + count, context, self.pairs)

    def terms(self) -> tuple[int, ...]:
        """A step is bound by memory for its first 3 to 30 tokens on a CPU, and for over a hundred on a GPU."""
        tokens, rows, context, pairs = self
        return 1, tokens, *[max(0, tokens - knee) for knee in KNEES], rows, context, pairs


class Costs(NamedTuple):
    """Seconds for each of `Work.terms`. None is negative, so more work never costs less."""

    step: float = 0.0
    token: float = 0.0
    token_past_3: float = 0.0
    token_past_7: float = 0.0
    token_past_15: float = 0.0
    token_past_31: float = 0.0
    token_past_128: float = 0.0
    row: float = 0.0
    context: float = 0.0
    pair: float = 0.0

    def seconds(self, work: Work) -> float:
        total: float = sum(map(float.__mul__, self, work.terms()))
        return total

    @classmethod
    def fit(cls, steps: Iterable[tuple[Work, float]]) -> "Costs":
        """Least squares on relative errors, so that long steps and hiccups do not drown the rest."""
        works, times = zip(*steps, strict=True)
        terms = np.array([work.terms() for work in works]) / np.maximum(times, 1e-6)[:, None]
        scales = np.maximum(np.linalg.norm(terms, axis=0), 1e-9)
        terms /= scales
        gram = terms.T @ terms + 1e-5 * np.eye(len(scales))  # A little ridge, since terms often move together.
        target = terms.sum(axis=0)
        kept = list(range(len(scales)))
        while True:  # Drop the most negative term until there is none.
            solved = np.linalg.solve(gram[np.ix_(kept, kept)], target[kept])
            if solved.min() >= 0:
                break
            del kept[solved.argmin()]
        solution = np.zeros(len(scales))
        solution[kept] = solved
        return cls(*(solution / scales).tolist())


class CostModel:
    """Keeps the latest steps of each size, so that an hour of decoding does not erase what prompts cost."""

    STEPS_PER_SIZE = 16
    REFIT_SECONDS = 0.02  # Of errors since the last fit.
    FIRST_GUESS = Costs(step=0.005, token=0.001)

    def __init__(self) -> None:
        self.costs = self.FIRST_GUESS
        self.most_tokens = 0  # In any step so far.
        # By the power of two of their tokens, and by whether they had prompt chunks.
        self._steps: defaultdict[tuple[int, bool], deque[tuple[Work, float]]] = defaultdict(
            lambda: deque(maxlen=self.STEPS_PER_SIZE)
        )
        self._error_seconds = 0.0

    def observe(self, work: Work, seconds: float) -> None:
        similar = self._steps[work.tokens.bit_length(), work.pairs > 0]
        similar.append((work, seconds))
        self.most_tokens = max(self.most_tokens, work.tokens)
        self._error_seconds += abs(seconds - self.costs.seconds(work))
        if len(similar) <= 2 or self._error_seconds >= self.REFIT_SECONDS:
            self.costs = Costs.fit(step for steps in self._steps.values() for step in steps)
            self._error_seconds = 0.0
