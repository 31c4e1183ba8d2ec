"""A request, as the scheduler knows it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Encoded, Failed, Logprob, NewRequest


@dataclass(slots=True, eq=False)
class Sequence:
    request: int
    source: Encoded  # Shared by all choices of a request.
    eos_token_ids: frozenset[int]
    limit: int  # The length at which it ends.
    tokens: list[int]  # The prompt, then the output whose results are in.
    arrived: float
    prompt_seconds: float  # What its prompt was expected to cost when it arrived.
    prompt_scores: list[Logprob] | None  # Those so far, while its prompt is being scored.
    ended: bool = False
    cached_tokens: int | None = None  # Found in the cache when it was first admitted.

    # While it runs:
    row: int = 0
    rank: float = 0.0  # The prompt with the lowest gets its chunk first.
    computed: int = 0  # Tokens in steps that have been sent. It counts every granted draft until its result is in.
    blocks: list[int] = field(default_factory=list)
    room: int = 0  # Positions in those blocks.
    prefix_ids: list[Hashable] = field(default_factory=list)  # The cache's names for its first 0, 1, ... full blocks.

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.source.prompt)

    @property
    def skippable(self) -> int:
        """The leading tokens whose logits nobody needs."""
        return len(self.tokens) - 1 if self.prompt_scores is None else len(self.prompt_scores)

    def admission(self) -> NewRequest:
        source, score_from = self.source, None if self.prompt_scores is None else len(self.prompt_scores)
        return NewRequest(
            self.row, self.tokens.copy(), self.computed, source.options, source.rules, self.output_length,
            self.request - source.request, score_from,
        )  # fmt: skip

    def failure(self) -> Failed:
        """For when no token could be drawn."""
        error = RequestError("The model's logits for this request were not finite.", "internal")
        if self.source.rules.grammar:
            error = RequestError("The grammar allows no next token, or has become too complex to follow.")
        return Failed(self.request, error.as_event(None))
