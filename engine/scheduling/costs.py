"""What a step costs: a small linear model, fitted to the steps that have run."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Past each of these token counts, a further token may cost more, because arithmetic replaces memory bandwidth as the
# limit. That happens somewhere between 3 and 30 tokens on a CPU, and at over a hundred on a GPU.
TOKEN_BREAKPOINTS = (3, 7, 15, 31, 128)
RIDGE = 1e-5  # A little regularisation, since the terms often move together.
# Until steps have differed in `Work.rows`, the fit could mistake the fixed cost for a cost per row of logits, and draft
# tokens, which add a row each, would seem expensive. A stronger penalty on the row term prevents that.
ROW_RIDGE = 1e-3


class Work(NamedTuple):
    """The sizes that a step's time depends on."""

    tokens: int = 0
    rows: int = 0  # Rows of logits: one for each sequence, and one for each draft token.
    context: int = 0  # Cached positions that are read, summed over sequences.
    pairs: int = 0  # The query-key pairs that attention computes for prompt tokens and draft tokens.
    tower_products: int = 0  # The multiply-adds in the vision tower's matrix products.
    tower_attention: int = 0  # The multiply-adds in the vision tower's attention.

    @property
    def tower_size(self) -> int:
        """All the vision tower's multiply-adds."""
        return self.tower_products + self.tower_attention

    def with_chunk(self, start: int, count: int) -> "Work":
        """Add `count` prompt tokens of one sequence, from position `start`."""
        return Work(
            tokens=self.tokens + count,
            rows=self.rows + 1,
            context=self.context + start + count,
            pairs=self.pairs + count * start + count * (count + 1) // 2,
            tower_products=self.tower_products,
            tower_attention=self.tower_attention,
        )

    def with_drafts(self, count: int) -> "Work":
        """Add `count` draft tokens to a step of decodes. A sequence's KV is read once for all of its drafts."""
        return Work(
            tokens=self.tokens + count,
            rows=self.rows + count,
            context=self.context + count,
            pairs=self.pairs + count * self.context // self.rows,
        )

    def terms(self) -> tuple[int, ...]:
        """The variables of the linear model."""
        tokens, *others = self
        runs_decoder = 1 if tokens or not self.tower_size else 0
        return runs_decoder, tokens, *[max(0, tokens - point) for point in TOKEN_BREAKPOINTS], *others

    def split(self) -> tuple["Work", "Work"]:
        """The decoder's part and the vision tower's part, which the executor times separately."""
        tower = Work(tower_products=self.tower_products, tower_attention=self.tower_attention)
        return Work(self.tokens, self.rows, self.context, self.pairs), tower


class Costs(NamedTuple):
    """Seconds for each of `Work.terms`. No cost is negative, so more work never costs less."""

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
    tower_product: float = 0.0
    tower_attention: float = 0.0

    def seconds(self, work: Work) -> float:
        total: float = sum(map(float.__mul__, self, work.terms()))
        return total

    @classmethod
    def fit(cls, steps: Iterable[tuple[Work, float]]) -> "Costs":
        """Least squares on relative errors, so that long steps and outliers do not dominate the fit."""
        works, seconds = zip(*steps, strict=True)
        terms = np.array([work.terms() for work in works]) / np.maximum(seconds, 1e-6)[:, None]
        scales = np.maximum(np.linalg.norm(terms, axis=0), 1e-9)
        terms /= scales
        gram = terms.T @ terms + RIDGE * np.eye(len(scales))
        row_term = cls._fields.index("row")
        gram[row_term, row_term] += ROW_RIDGE
        solution = solve_nonnegative(gram, terms.sum(axis=0))
        return cls(*(solution / scales).tolist())


def solve_nonnegative(gram: NDArray[np.float64], target: NDArray[np.float64]) -> NDArray[np.float64]:
    """Solves the normal equations, and drops the most negative term until no term is negative."""
    kept_terms = list(range(len(target)))
    while (solved := np.linalg.solve(gram[np.ix_(kept_terms, kept_terms)], target[kept_terms])).min() < 0:
        del kept_terms[solved.argmin()]
    solution = np.zeros(len(target))
    solution[kept_terms] = solved
    return solution


class CostModel:
    """Fits `Costs` to the latest steps of each size, so that decodes do not erase what prompts cost."""

    STEPS_PER_SIZE = 16
    REFIT_SECONDS = 0.02  # The model is fitted again once its errors in predicting step times add up to this.

    def __init__(self) -> None:
        self.costs = Costs(step=0.005, token=0.001)  # A guess, until a step has been measured.
        self.largest_step_tokens = 0  # The token count of the largest step so far.
        self.largest_tower_size = 0  # The largest `Work.tower_size` so far.
        # Steps are grouped by their sizes' powers of two, and by whether they had prompt or draft tokens.
        self._steps_by_size: defaultdict[tuple[int, bool, int], deque[tuple[Work, float]]] = defaultdict(
            lambda: deque(maxlen=self.STEPS_PER_SIZE)
        )
        self._error_seconds = 0.0

    def observe(self, work: Work, seconds: float, tower_seconds: float = 0.0) -> None:
        """`seconds` is the decoder's time. Either the decoder or the vision tower may have had no work."""
        decoder_work, tower_work = work.split()
        if decoder_work.tokens:
            self._observe_part(decoder_work, seconds)
        if tower_work.tower_size:
            self._observe_part(tower_work, tower_seconds)

    def _observe_part(self, work: Work, seconds: float) -> None:
        similar_steps = self._steps_by_size[work.tokens.bit_length(), work.pairs > 0, work.tower_size.bit_length()]
        similar_steps.append((work, seconds))
        self.largest_step_tokens = max(self.largest_step_tokens, work.tokens)
        self.largest_tower_size = max(self.largest_tower_size, work.tower_size)
        self._error_seconds += abs(seconds - self.costs.seconds(work))
        is_new_size = len(similar_steps) <= 2
        if is_new_size or self._error_seconds >= self.REFIT_SECONDS:
            fitted = Costs.fit(step for steps in self._steps_by_size.values() for step in steps)
            if not self.largest_step_tokens:  # Only the tower has run, so keep the guess for the decoder.
                fitted = fitted._replace(step=self.costs.step, token=self.costs.token)
            self.costs = fitted
            self._error_seconds = 0.0
