"""Decides every step: who is in the batch, with how many tokens, and in which blocks.

A sequence has tokens and a count of those computed, and a step advances some counts. Steps run whole and in order, so
a row or a block that is freed here can be given to the very next step, even while an earlier one still uses it.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Capacity, Encoded, Failed, Generated, Step, StepResult
from chairlift.engine.protocol import FinishReason
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.kv_cache.paged_cache import PagedCache
from chairlift.engine.scheduling.pacing import Pacer
from chairlift.engine.scheduling.policies import Policy, make_policy
from chairlift.engine.scheduling.sequence import Sequence
from chairlift.engine.settings import Settings

STEPS_IN_FLIGHT = 2


@dataclass(slots=True)
class Plan:
    """A step that has been decided. Its result is matched to this, never to the rows' present holders."""

    step: Step
    sequences: list[Sequence] = field(default_factory=list)  # The decodes, then the chunks.
    work: Work = field(default_factory=Work)
    samples: int = 0
    state: dict[str, int] = field(default_factory=dict)  # For the log.


class Scheduler:
    def __init__(
        self, capacity: Capacity, cache: PagedCache, policy: Policy, pacer: Pacer, log: Callable[..., object]
    ) -> None:
        self.cache, self._policy, self._pacer, self._log = cache, policy, pacer, log
        self._capacity = capacity
        self._free_rows = list(reversed(range(capacity.max_num_seqs)))
        self._live: dict[int, Sequence] = {}
        self._prefilling: list[Sequence] = []
        self._decoding: list[Sequence] = []  # Oldest first.
        self._preempted: deque[Sequence] = deque()
        self.in_flight: deque[Plan] = deque()
        self._steps = 0
        self._last_preemption = 0  # The last step that can hold a preempted sequence's token.
        self._next_due = 0.0
        self._gathered_at = -math.inf  # Until then, an idle engine waits for more of a burst.

    @classmethod
    def configured(
        cls, capacity: Capacity, settings: Settings, log: Callable[..., object], run_ahead: bool = True
    ) -> "Scheduler":
        cache = PagedCache(capacity, settings.prefix_cache)
        target = settings.target_gap_ms and settings.target_gap_ms / 1e3
        pacer = Pacer(capacity.max_num_batched_tokens, target, run_ahead)
        return cls(capacity, cache, make_policy(settings.policy, capacity.max_num_seqs), pacer, log)

    @property
    def due(self) -> float:
        """The time from which `schedule` may have a step to give."""
        if len(self.in_flight) == STEPS_IN_FLIGHT or not self._live:
            return math.inf
        return self._next_due if self.in_flight else self._gathered_at

    @property
    def load(self) -> dict[str, int]:
        """The state of the queue and the cache, for the log."""
        running, size = self._decoding + self._prefilling, self.cache.block_size
        return {
            "waiting": len(self._live) - len(running),
            "running": len(running),
            "held_slots": self.cache.pool.held * size,
            "cached_slots": len(self.cache.pool.cached) * size,
            "empty_slots": sum([sequence.room - sequence.computed for sequence in running]),
        }

    def add(self, request: Encoded, now: float) -> None:
        longest, prompt = self._capacity.longest_sequence, request.prompt
        if (length := len(prompt) + max(map(len, request.outputs.values()))) >= longest:
            raise RequestError.too_long(f"its {length} tokens", longest)
        if not self._live and not self.in_flight:
            self._gathered_at = now + self._pacer.gather(length)
        for choice, output in request.outputs.items():
            sequence = self._live[request.request + choice] = Sequence(
                request.request + choice,
                request,
                frozenset(request.rules.eos_token_ids),
                limit=min(len(prompt) + request.options.max_tokens, longest),
                tokens=[*prompt, *output],
                arrived=now,
                prompt_seconds=self._pacer.seconds(Work().with_chunk(0, length)),
                prompt_scores=[] if request.options.prompt_logprobs and not choice and not output else None,
            )
            if request.recovered:  # It was running before a restart, so it goes ahead of new work.
                sequence.cached_tokens = 0
                self._preempted.append(sequence)
            else:
                self._policy.add(sequence)
            self._log("request_queued", request=sequence.request)

    def abort(self, request: int, reason: str = "abort") -> bool:
        """End the request, in whatever state it is. False if it had already ended."""
        if sequence := self._live.get(request):
            self._end(sequence, reason)
        return sequence is not None

    def schedule(self, now: float) -> Step | None:
        if now < self.due:
            return None
        plan = Plan(Step(self._steps + 1, [], [], [], []))
        self.cache.trim()
        self._plan_decodes(plan)
        self._plan_chunks(plan, now)
        if not plan.sequences:
            return None
        if self._capacity.can_draft and not plan.step.chunks:
            self._grant_drafts(plan)
        plan.step.blocks += self.cache.allocate_slots(plan.sequences[: len(plan.step.decodes)])
        plan.state = self.load
        # A sequence that this step takes to its limit needs nothing more, so it leaves without waiting for the result.
        for sequence in [sequence for sequence in self._decoding if sequence.computed + 1 == sequence.limit]:
            self._vacate(sequence)
        self._steps += 1
        self.in_flight.append(plan)
        if len(self.in_flight) == 1:
            self._next_due = now + self._pacer.hold(plan.work)
        return plan.step

    def commit(self, result: StepResult, now: float) -> tuple[Generated, list[Failed]]:
        """Take in the oldest step's result. Returns its tokens, and the requests for which none could be drawn."""
        plan = self.in_flight.popleft()
        broken = [plan.sequences[index] for index in result.broken]
        failed = [sequence.failure() for sequence in broken if self.abort(sequence.request, "error")]
        if plan.step.draft_budget:
            self._return_grants(plan, result)
        generated = Generated()
        for sequence, tokens in zip(plan.sequences, result.tokens, strict=True):
            if sequence.ended or not tokens:
                continue
            sequence.tokens += tokens
            generated.requests.append(sequence.request)
            generated.tokens.append(tokens)
            if tokens[-1] in sequence.eos_token_ids or len(sequence.tokens) == sequence.limit:
                reason: FinishReason = "stop" if tokens[-1] in sequence.eos_token_ids else "length"
                generated.finished[sequence.request] = reason
                self._end(sequence, reason)
        generated.scores = {plan.sequences[index].request: scores for index, scores in result.scores.items()}
        for index in range(len(plan.step.decodes), len(plan.sequences)):
            sequence = plan.sequences[index]
            if sequence.prompt_scores is not None:
                sequence.prompt_scores += result.prompt_scores.get(index, ())
            if result.tokens[index]:  # What was learnt of the prompt goes out with the first token.
                generated.cached_tokens[sequence.request] = sequence.cached_tokens or 0
                if sequence.prompt_scores is not None:
                    generated.prompt_scores[sequence.request], sequence.prompt_scores = sequence.prompt_scores, None
        self._record(plan, result, sum(map(len, generated.tokens)), now)
        return generated, failed

    def _plan_decodes(self, plan: Plan) -> None:
        """Every decoding sequence is in every step. If blocks run out, the newest make way."""
        for sequence in [sequence for sequence in self._decoding if sequence.computed == sequence.room]:
            while sequence.blocks and not self.cache.available:
                self._preempt((self._prefilling or self._decoding)[-1])
            if sequence.blocks:
                plan.step.blocks.append(self.cache.grow(sequence))
        context = 0
        for sequence in self._decoding:
            sequence.computed += 1
            context += sequence.computed
        plan.sequences = self._decoding.copy()
        plan.step.decodes = [sequence.row for sequence in self._decoding]
        plan.work = Work(len(self._decoding), len(self._decoding), context)
        plan.samples = len(self._decoding)

    def _grant_drafts(self, plan: Plan) -> None:
        """A grant stops two short of the limit, so that no step is thought to be the last while a count is unsure."""
        floors = plan.step.min_acceptance = self._pacer.min_acceptance(
            plan.work, self._capacity.max_samples - plan.samples
        )
        for sequence in plan.sequences if floors else ():
            wanted = min(len(floors), sequence.limit - sequence.computed - 3)
            if sequence.computed + wanted > sequence.room and self.cache.available > len(plan.sequences):
                plan.step.blocks.append(self.cache.grow(sequence))
            if (grant := min(wanted, sequence.room - sequence.computed)) > 0:
                plan.step.draft_budget[sequence.row] = grant
                sequence.computed += grant

    def _return_grants(self, plan: Plan, result: StepResult) -> None:
        for sequence, row, tokens in zip(plan.sequences, plan.step.decodes, result.tokens, strict=True):
            if sequence.blocks:
                sequence.computed -= plan.step.draft_budget.get(row, 0) + 1 - len(tokens)
        plan.work = plan.work.with_drafts(result.drafted)

    def _plan_chunks(self, plan: Plan, now: float) -> None:
        """Fill the rest of the step with prompts, started or waiting, in the policy's order."""
        decodes, started = plan.work, deque(self._prefilling)
        while (admitted := self._admit(plan, started[0].rank if started else math.inf, now)) or started:
            sequence = admitted or started.popleft()
            wanted = self.cache.longest_chunk(sequence)
            scored, spare = sequence.prompt_scores is not None, self._capacity.max_samples - plan.samples
            most = min(wanted, spare) if scored or not spare else wanted
            if count := self._pacer.chunk(decodes, plan.work, sequence.computed, most):
                plan.samples += count if scored else 1
                plan.sequences.append(sequence)
                plan.step.chunks.append((sequence.row, count))
                plan.work = plan.work.with_chunk(sequence.computed, count)
                sequence.computed += count
                plan.step.blocks += self.cache.allocate_slots([sequence])
                self.cache.publish(sequence)
            if count < wanted:
                return
            if sequence.computed == len(sequence.tokens):
                self._prefilling.remove(sequence)
                self._decoding.append(sequence)

    def _admit(self, plan: Plan, rank_to_beat: float, now: float) -> Sequence | None:
        """Give the next waiting sequence a row and blocks, if it is its turn and there is room."""
        if not self._free_rows or not (sequence := self._next_waiting()):
            return None
        rank, running = self._policy.rank(sequence, now), self._decoding + self._prefilling
        context = sum([len(other.tokens) for other in (sequence, *running)])
        if rank >= rank_to_beat or not self._pacer.allows(len(running) + 1, context):
            return None
        prefix = self.cache.find_prefix(sequence)
        if self.cache.will_extend(self._prefilling, sequence, prefix):
            return None
        if not self.cache.has_room(sequence, prefix, spare=len(running)):  # So that nobody is preempted at once.
            return None

        if self._preempted:
            self._preempted.popleft()
        else:
            self._policy.admit(sequence, now)
        sequence.row, sequence.rank = self._free_rows.pop(), rank
        plan.step.blocks += self.cache.admit(sequence, prefix)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._prefilling.append(sequence)
        self._prefilling.sort(key=lambda other: other.rank)
        row, resumed = sequence.row, sequence.computed
        plan.step.new_requests.append(sequence.admission())
        self._log("request_admitted", request=sequence.request, step=plan.step.number, row=row, cached_tokens=resumed)
        return sequence

    def _next_waiting(self) -> Sequence | None:
        if not self._preempted:
            return self._policy.peek(len(self._decoding) + len(self._prefilling))
        token_pending = self.in_flight and self.in_flight[0].step.number <= self._last_preemption
        return None if token_pending else self._preempted[0]

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._preempted.appendleft(sequence)
        self._last_preemption = self._steps
        self._log("request_preempted", request=sequence.request, step=self._steps + 1)

    def _vacate(self, sequence: Sequence) -> None:
        (self._prefilling if sequence in self._prefilling else self._decoding).remove(sequence)
        self._free_rows.append(sequence.row)
        self.cache.release(sequence)

    def _end(self, sequence: Sequence, reason: str) -> None:
        sequence.ended = True
        del self._live[sequence.request]
        if sequence.blocks:
            self._vacate(sequence)
        elif sequence.cached_tokens is None:
            self._policy.discard(sequence)
        elif sequence in self._preempted:
            self._preempted.remove(sequence)
        self._log("request_finished", request=sequence.request, reason=reason, output_tokens=sequence.output_length)

    def _record(self, plan: Plan, result: StepResult, generated: int, now: float) -> None:
        self._pacer.model.observe(plan.work, result.seconds)
        if self.in_flight:
            self._next_due = now + self._pacer.hold(self.in_flight[0].work)
        decodes = len(plan.step.decodes)
        chunks = zip(plan.sequences[decodes:], plan.step.chunks, result.tokens[decodes:], strict=True)
        self._log(
            "step",
            step=result.number,
            ended=result.ended,
            seconds=result.seconds,
            idle_seconds=result.idle_seconds,
            decodes=decodes,
            chunks=[(sequence.request, count, len(tokens)) for sequence, (_, count), tokens in chunks],
            generated=generated,
            drafted=result.drafted,
            tokens=plan.work.tokens,
            context=plan.work.context,
            pairs=plan.work.pairs,
            **plan.state,
        )
