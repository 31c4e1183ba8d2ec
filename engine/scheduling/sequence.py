"""A request, as the scheduler knows it."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from chairlift.engine.protocol import Options


@dataclass(slots=True, eq=False)
class Sequence:
    request: int
    tenant: int
    options: Options
    end_tokens: frozenset[int]
    prompt_length: int
    limit: int  # The length at which it ends.
    tokens: list[int]  # The prompt, then the output whose results are in.
    arrived: float
    prompt_seconds: float  # What its prompt was expected to cost when it arrived.
    ended: bool = False
    cached_tokens: int | None = None  # Found in the cache when it was first admitted.

    # While it runs:
    row: int = 0
    rank: float = 0.0  # The prompt with the lowest gets its chunk first.
    computed: int = 0  # Tokens in steps that have been sent. Under run-ahead it can pass len(tokens).
    blocks: list[int] = field(default_factory=list)
    room: int = 0  # Positions in those blocks.
    published: int = 0  # Leading blocks that others can find,
    lineage: Hashable = None  # and the cache's name for all the tokens in them.

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length
