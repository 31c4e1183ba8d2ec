"""Continuous batching: decides which sequences are in each step, with how many tokens, and in which blocks.

Each sequence counts how many of its tokens are computed, and a step advances the counts of the sequences in it.
A row is a sequence's place in the batch, and a slot is one token's place in the KV cache. Steps run whole and in order,
so a row or a block that is freed here can go to the very next step, even while an earlier step still uses it.
"""

import math
from collections import Counter, deque
from collections.abc import Callable

from chairlift.engine.disk_cache.searcher import DiskSearcher
from chairlift.engine.encoded import PackedRequest
from chairlift.engine.messages import Capacity, Generated, Step, StepResult
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.disk.tier import DiskTier
from chairlift.engine.scheduling.draft_budget import DraftScheduler
from chairlift.engine.scheduling.images import ImageScheduler
from chairlift.engine.scheduling.kv_cache.paged_cache import CachedPrefix, PagedCache
from chairlift.engine.scheduling.outputs import append_tokens
from chairlift.engine.scheduling.pacing import Pacer
from chairlift.engine.scheduling.policies import make_policy
from chairlift.engine.scheduling.prerequisites import Prerequisite
from chairlift.engine.scheduling.prerequisites.adapters import AdapterSlots
from chairlift.engine.scheduling.prerequisites.grammars import GrammarLoads
from chairlift.engine.scheduling.sequence import QUEUED, PromptLogprobsCollector, Sequence, Status
from chairlift.engine.scheduling.step_plan import StepPlan
from chairlift.engine.scheduling.waiting import WaitingQueue
from chairlift.engine.settings import Settings

STEPS_IN_FLIGHT = 2
# A cached prompt uses none of a step's token budget but takes time to admit, so a step also limits its requests' bytes.
MAX_ADMITTED_BYTES = 256 << 10


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        settings: Settings,
        log: Callable[..., object],
        run_ahead: bool = True,
        disk: DiskSearcher | None = None,
    ) -> None:
        """Without `run_ahead`, a step is decided only after the result of the step before it has come in."""
        self._capacity = capacity
        self._key_priorities = settings.key_priorities
        self._log = log
        self.cache = PagedCache(capacity, settings.prefix_cache and not capacity.bidirectional)
        target_seconds = settings.target_gap_ms / 1e3 if settings.target_gap_ms else None
        self._pacer = Pacer(capacity.max_num_batched_tokens, target_seconds, run_ahead)
        self._drafts = DraftScheduler(capacity, self.cache, self._pacer, settings.share_outputs)
        rows = capacity.max_num_seqs
        self.grammars = GrammarLoads(make_policy(settings.policy, rows), max_loaded=rows)
        self.adapter_slots = AdapterSlots(settings.max_loras)
        self.disk = DiskTier(disk, self.cache, self._pacer, log, len(settings.executors), rows) if disk else None
        disk_tiles = self.disk.tiles if self.disk else None
        self.images = (
            ImageScheduler(capacity, self._pacer, settings.prefix_cache, disk_tiles) if capacity.tower else None
        )
        at_front: list[Prerequisite] = [self.adapter_slots, self.disk.reads] if self.disk else [self.adapter_slots]
        policy = make_policy(settings.policy, rows)
        self.waiting = WaitingQueue(policy, on_arrival=[self.grammars], at_front=at_front, rows=rows)
        self._free_rows = list(reversed(range(rows)))
        self._live: dict[int, Sequence] = {}
        self._prefilling: list[Sequence] = []  # Sorted by `prefill_due`.
        self._decoding: list[Sequence] = []  # The oldest stream is first.
        self.in_flight: deque[StepPlan] = deque()
        self._step_count = 0
        self._last_preemption_step = 0  # The last step that may bring a token for a preempted sequence.
        self._next_step_at = 0.0  # When to decide the next step, if a step is in flight.
        self._first_step_at = -math.inf  # An idle engine waits until this time for more requests to arrive.

    @property
    def due(self) -> float:
        """The earliest time at which `schedule` may return a step."""
        if len(self.in_flight) == STEPS_IN_FLIGHT or not self._live:
            return math.inf
        return self._next_step_at if self.in_flight else self._first_step_at

    @property
    def occupancy(self) -> dict[str, int]:
        """The state of the queue and the cache, for the log."""
        running = self._running
        return {
            "waiting": self.waiting.length,
            "running": len(running),
            "held_slots": self.cache.pool.held * self.cache.block_size,
            "cached_slots": len(self.cache.pool.cached) * self.cache.block_size,
            "empty_slots": sum([sequence.slots - sequence.computed for sequence in running]),
        }

    @property
    def _running(self) -> list[Sequence]:
        return self._decoding + self._prefilling

    def add(self, request: PackedRequest, now: float) -> None:
        longest_sequence = self._capacity.longest_sequence
        request.check_fits(longest_sequence)
        length = request.longest_tokens
        if not self._live and not self.in_flight:
            self._first_step_at = now + self._pacer.burst_wait(length)
        tower_work = self.images.encoding_work(request) if self.images else Work()
        prompt_seconds = self._pacer.seconds(tower_work.with_chunk(0, length))
        # With API keys, only the operator ranks tenants. A request's priority then orders only its own key's requests.
        tenant_priority = self._key_priorities.get(request.key, 0) if request.key else request.priority
        for choice, output in request.outputs.items():
            wants_prompt_logprobs = request.prompt_logprobs and choice == 0 and not output
            sequence = Sequence(
                request=request.request + choice,
                source=request,
                prompt_tokens=request.prompt_tokens,
                max_length=min(request.prompt_tokens + request.max_tokens, longest_sequence),
                arrived=now,
                prompt_seconds=prompt_seconds,
                tenant_priority=tenant_priority,
                prompt_logprobs=PromptLogprobsCollector() if wants_prompt_logprobs else None,
            )
            self._live[sequence.request] = sequence
            if request.recovered and output:
                self.waiting.add_preempted(sequence, self._running, first=False)
                if self.disk:  # Start now, so that the streams' blocks are read one straight after another.
                    self.disk.reads.check_or_load(sequence, self._running)
            else:
                self.waiting.add_new(sequence, self._running)
            self._log("request_queued", request=sequence.request)

    def finish(self, request: int, reason: str) -> bool:
        """End a sequence in any state, normally or not. Returns False if it had already ended."""
        sequence = self._live.pop(request, None)
        if sequence is None:
            return False
        status = sequence.status
        if sequence.is_running:
            self._remove_from_batch(sequence)
        sequence.status = Status.FINISHED
        if status in QUEUED:
            self.waiting.discard(sequence, status)
        self._log(
            "request_finished",
            request=request,
            reason=reason,
            output_tokens=sequence.output_tokens,
            drafted=sequence.drafted,
            accepted=sequence.accepted,
        )
        return True

    def grammar_loaded(self, request: int) -> None:
        self.grammars.finish_loading(request)
        self.waiting.release_arrivals(self._running)
        self._log("grammar_loaded", request=request)

    def image_loaded(self, slot: int, succeeded: bool) -> list[int]:
        """If the image could not be decoded, returns the request numbers of the sequences that the caller must end."""
        assert self.images
        return [sequence.request for sequence in self.images.finish_loading(slot, succeeded, self._prefilling)]

    def waiting_for(self, adapter_path: str) -> list[int]:
        """The request numbers of the sequences that wait for this adapter. Call it only for an unloaded adapter."""
        waiting = [each for each in self._live.values() if each.status in QUEUED]
        return [each.request for each in waiting if each.source.adapter_path == adapter_path]

    def schedule(self, now: float) -> Step | None:
        if now < self.due:
            return None
        plan = StepPlan(Step(self._step_count + 1, new_requests=[], blocks=[], decodes=[], chunks=[]))
        self.cache.free_unneeded()
        self._schedule_decodes(plan)
        self._schedule_prefills(plan, now)
        if plan.is_empty:
            return None
        if self._capacity.can_draft and plan.step.decodes and not (plan.step.chunks or plan.step.tower_pieces):
            self._drafts.schedule(plan)
        plan.step.blocks += self.cache.allocate_slots(plan.sequences[: len(plan.step.decodes)])
        plan.occupancy = self.occupancy
        # A sequence that this step takes to its end needs nothing more, so it leaves without waiting for the result.
        for sequence in [each for each in self._decoding if each.computed + 1 >= each.max_length]:
            if sequence.row not in plan.step.draft_budget:
                self._remove_from_batch(sequence)
                sequence.status = Status.FINISHING
        self._step_count += 1
        self.in_flight.append(plan)
        if len(self.in_flight) == 1:
            self._begin(plan, now)
        return plan.step

    def commit(self, result: StepResult, now: float) -> Generated:
        """Take in the result of the oldest step in flight."""
        plan = self.in_flight.popleft()
        self._drafts.commit(plan, result)
        generated = append_tokens(plan, result)
        for failed in generated.failed:
            failed.failure = result.failures.get(failed.request, failed.failure)
            self.finish(failed.request, "error")
        for request, reason in generated.finished.items():
            self._drafts.observe_output_length(self._live[request])
            self.finish(request, reason)
        self._pacer.model.observe(plan.work, result.seconds, result.tower_seconds)
        if self.in_flight:
            self._begin(self.in_flight[0], now)
        self._log("step", **plan.log_fields(result, sum(map(len, generated.tokens))))
        return generated

    def _begin(self, plan: StepPlan, now: float) -> None:
        """Note that the executor has begun this step, because the results of all earlier steps are in."""
        self._next_step_at = math.inf if plan.next_step_waits else now + self._pacer.next_step_delay(plan.work)
        self._drafts.begin(plan)

    def _schedule_decodes(self, plan: StepPlan) -> None:
        """Every decoding sequence is in every step. If blocks run out, some sequences are preempted."""
        for sequence in [each for each in self._decoding if each.computed == each.slots]:
            while sequence.is_running and not self.cache.available:
                self._preempt(choose_victim(self._prefilling, self._decoding))
            if sequence.is_running:
                plan.step.blocks.append(self.cache.append_block(sequence))
        context = 0
        for sequence in self._decoding:
            sequence.computed += 1
            context += sequence.computed
        plan.sequences = self._decoding.copy()
        plan.step.decodes = [sequence.row for sequence in self._decoding]
        plan.samples = len(self._decoding)
        plan.work = Work(tokens=plan.samples, rows=plan.samples, context=context)

    def _schedule_prefills(self, plan: StepPlan, now: float) -> None:
        """Chunked prefill: fill the rest of the step with prompts, started or waiting, in the policy's order."""
        decodes = plan.work
        started = deque(self._prefilling)
        while True:
            admitted = self._admit_next(plan, started[0].prefill_due if started else math.inf, now)
            if not admitted and not started:
                return
            sequence = admitted or started.popleft()
            wanted = self.cache.longest_chunk(sequence)
            if self._add_chunk(plan, decodes, sequence, wanted) < wanted:
                if self.images and self.images.is_loading_for(sequence):
                    continue  # Other prompts go on while the executor decodes this sequence's image, or reads a tile.
                next_waiting = self._next_waiting(now) if plan.blocked_by == "step_size" else None
                if next_waiting and self.cache.shares_next_block(sequence, next_waiting):
                    plan.blocked_by = "prefix"
                return
            if sequence.computed == len(sequence.tokens):
                self._prefilling.remove(sequence)
                self._decoding.append(sequence)
                sequence.status = Status.DECODING

    def _add_chunk(self, plan: StepPlan, decodes: Work, sequence: Sequence, wanted: int) -> int:
        """Add up to `wanted` of the sequence's prompt tokens to the step. Returns how many fitted."""
        spare_samples = self._capacity.max_samples - plan.samples
        if sequence.prompt_logprobs or not spare_samples:
            wanted = min(wanted, spare_samples)
        if self.images and sequence.source.images:
            count = self.images.plan_chunk(plan, decodes, sequence, wanted)
        else:
            count = self._pacer.chunk_size(decodes, plan.work, sequence.computed, wanted)
        if self._capacity.bidirectional and count < len(sequence.tokens):
            return 0
        if count:
            plan.samples += count if sequence.prompt_logprobs else 1
            plan.sequences.append(sequence)
            plan.step.chunks.append((sequence.row, count))
            plan.work = plan.work.with_chunk(sequence.computed, count)
            sequence.computed += count
            plan.step.blocks += self.cache.allocate_slots([sequence])
            self.cache.cache_full_blocks(sequence)
        return count

    def _admit_next(self, plan: StepPlan, order_to_beat: float, now: float) -> Sequence | None:
        """Admit the next waiting sequence, if there is room and its prefill order is lower than `order_to_beat`."""
        plan.blocked_by = "step_size" if self._free_rows else "slots"  # The log calls a batch row a slot.
        if not self._free_rows or plan.admitted_bytes > MAX_ADMITTED_BYTES:
            return None
        sequence = self._next_waiting(now)
        if sequence is None:
            plan.blocked_by = "slots" if self.adapter_slots.has_waiting_sequences else "nothing"
            return None
        order = self.waiting.policy.prefill_due(sequence, now)
        if order >= order_to_beat:
            return None
        sequence.unpack()
        running = self._running
        context = sum([len(each.tokens) for each in (sequence, *running)])
        if not self._pacer.allows_batch(len(running) + 1, context):
            plan.blocked_by = "latency_target"
            return None
        prefix = self.cache.find_prefix(sequence)
        if self.cache.prefix_will_grow(self._prefilling, sequence, prefix):
            plan.blocked_by = "prefix"  # A running prompt is about to cache more of this one, so wait and reuse that.
            return None
        # A spare block for each running sequence keeps this admission from causing a preemption at once.
        if not self.cache.has_room(sequence, prefix, spare=len(running)):
            plan.blocked_by = "kv_cache"
            return None
        self._admit(plan, sequence, prefix, order, now)
        return sequence

    def _admit(self, plan: StepPlan, sequence: Sequence, prefix: CachedPrefix, order: float, now: float) -> None:
        """Give the sequence a row and blocks, and tell the executor in this step."""
        is_new = sequence.status is Status.WAITING
        self.waiting.pop(sequence, now)
        sequence.status = Status.PREFILLING
        sequence.row = self._free_rows.pop()
        sequence.prefill_due = order
        plan.step.blocks += self.cache.admit(sequence, prefix)
        if is_new:
            sequence.cached_tokens = sequence.computed
            sequence.disk_tokens = min(sequence.disk_tokens, sequence.computed)  # Blocks may have been evicted again.
        if self.disk:
            self.disk.writes.follow(sequence, prefix.matched)
        self._prefilling.append(sequence)
        self._prefilling.sort(key=lambda each: each.prefill_due)
        source = sequence.source
        adapter = self.adapter_slots.use(source.adapter_path)
        plan.step.new_requests.append(sequence.as_new_request(adapter, self._drafts.output_scope(sequence)))
        plan.admitted_bytes += len(source.prompt) + len(source.sampling.data) + len(source.text.data)
        self._log(
            "request_admitted",
            request=sequence.request,
            step=plan.step.number,
            row=sequence.row,
            cached_tokens=sequence.computed,
        )

    def _next_waiting(self, now: float) -> Sequence | None:
        sequence = self.waiting.peek(self._running, now)
        if sequence and sequence.status is Status.PREEMPTED:  # It cannot resume while a step in flight may add a token.
            token_in_flight = self.in_flight and self.in_flight[0].step.number <= self._last_preemption_step
            return None if token_in_flight else sequence
        return sequence

    def _preempt(self, sequence: Sequence) -> None:
        """The sequence keeps its tokens, and their KV is computed again when it is readmitted."""
        self._remove_from_batch(sequence)
        self.waiting.add_preempted(sequence, self._running, first=True)
        self._last_preemption_step = self._step_count
        self._log("request_preempted", request=sequence.request, step=self._step_count + 1)

    def _remove_from_batch(self, sequence: Sequence) -> None:
        running = self._prefilling if sequence.status is Status.PREFILLING else self._decoding
        running.remove(sequence)
        self._free_rows.append(sequence.row)
        self.cache.free(sequence)


def choose_victim(prefilling: list[Sequence], decoding: list[Sequence]) -> Sequence:
    """Pick a sequence of the tenant with the most blocks, so that a tenant that fills the cache pauses no other.

    Pick the tenant's last prefilling sequence, which is not streaming, or else its newest decoding sequence.
    """
    candidates = [*reversed(prefilling), *reversed(decoding)]
    blocks_by_tenant: Counter[int] = Counter()
    for sequence in candidates:
        blocks_by_tenant[sequence.source.tenant] += len(sequence.blocks)
    return max(candidates, key=lambda sequence: blocks_by_tenant[sequence.source.tenant])
