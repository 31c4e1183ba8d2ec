"""A step that has been decided, and is waiting for its result."""

from dataclasses import dataclass, field
from typing import Any, Literal

from chairlift.engine.messages import Step, StepResult, TowerPiece
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.sequence import Sequence

# Why a waiting sequence was left out of a step, as the log words it. "slots": no batch row or no LoRA slot was free.
# "prefix": the sequence waits for a running sequence to cache a prefix that they share.
Obstacle = Literal["nothing", "slots", "kv_cache", "prefix", "latency_target", "step_size"]


@dataclass(slots=True)
class StepPlan:
    """Remembers which sequences a step ran, because their rows may be reassigned before its result arrives."""

    step: Step
    sequences: list[Sequence] = field(default_factory=list)  # The decodes, then the prefill chunks.
    work: Work = field(default_factory=Work)
    samples: int = 0  # The rows of logits that the step computes.
    next_step_waits: bool = False  # The next step is not decided before this step's result is in.
    draft_model_work: Work = field(default_factory=Work)  # The work of the draft model's first pass.
    admitted_bytes: int = 0  # The size of the requests that the step admits.
    blocked_by: Obstacle = "nothing"
    occupancy: dict[str, int] = field(default_factory=dict)  # The state of the queue and the cache, for the log.
    tower_requests: dict[int, None] = field(default_factory=dict)  # The sequences that the vision tower works for.

    @property
    def is_empty(self) -> bool:
        """A step that only admits a sequence is not empty. That sequence waits for its image to be decoded."""
        return not (self.sequences or self.step.tower_pieces or self.step.new_requests)

    def add_piece(self, sequence: Sequence, piece: TowerPiece, work: Work) -> None:
        """Add a piece of the vision tower's work. `work` is the whole step's work, including that piece."""
        self.step.tower_pieces.append(piece)
        self.tower_requests[sequence.request] = None
        self.work = work

    def log_fields(self, result: StepResult, generated: int) -> dict[str, Any]:
        """The log's `step` event."""
        decodes = len(self.step.decodes)
        chunks = zip(self.sequences[decodes:], self.step.chunks, result.tokens[decodes:], strict=True)
        draft_seconds = sum(each.seconds for each in result.draft_passes)
        tower_fields = {
            "tower_seconds": result.tower_seconds,
            "tower_requests": list(self.tower_requests),
            "tower_products": self.work.tower_products,
            "tower_attention": self.work.tower_attention,
        }
        return {
            "step": result.number,
            "ended": result.ended,
            "seconds": result.seconds + draft_seconds + result.tower_seconds,
            "draft_seconds": draft_seconds,
            "idle_seconds": result.idle_seconds,
            "decodes": decodes,
            "chunks": [(sequence.request, count, len(tokens)) for sequence, (_, count), tokens in chunks],
            "generated": generated,
            "drafted": result.drafted,
            "accepted": [len(result.tokens[index][1:]) for index in result.draft_lengths],
            "tokens": self.work.tokens,
            "context": self.work.context,  # The cached positions that were read.
            "pairs": self.work.pairs,  # The query-key pairs of attention.
            "blocked_by": self.blocked_by,
            **self.occupancy,
            **(tower_fields if self.tower_requests else {}),
        }
