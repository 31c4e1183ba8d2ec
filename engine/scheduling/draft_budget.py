"""Decides whether a step drafts, how many drafted tokens each sequence may check, and how likely they must be.

All costs of speculative decoding are weighed here. The executor only compares its guesses with the thresholds that the
step carries. A sequence's budget is the number of drafted tokens that it may check. The whole budget counts as computed
until the step's result says how many were accepted. Gains and costs are measured in tokens.
"""

import itertools

from chairlift.engine.messages import Capacity, StepResult
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.draft_model import MAX_DRAFT_TOKENS, DraftModelScheduler, Forecast
from chairlift.engine.scheduling.kv_cache.paged_cache import PagedCache
from chairlift.engine.scheduling.pacing import Pacer
from chairlift.engine.scheduling.sequence import Sequence
from chairlift.engine.scheduling.step_plan import StepPlan

# A drafted token must gain this many times its cost, since drafts make tokens faster, and so time worth more tokens.
DRAFT_PREMIUM = 1.3
MAX_REQUIRED_ACCEPTANCE = 0.9  # No token is drafted that would repay its cost only above this chance of acceptance.
# While drafts are unverified we do not know a sequence's length, so no step may be treated as its final one.
# A budget therefore stops this many tokens before the sequence's end.
END_MARGIN = 3
# With steps this long, waiting for a result costs next to nothing. The scheduler then waits, and needs no margin.
LONG_STEP_SECONDS = 0.02
# A GPU's wait is measured only when it happens. The estimate decays at other steps, so a high one cannot last forever.
WAIT_DECAY = 0.99


class DraftScheduler:
    def __init__(self, capacity: Capacity, cache: PagedCache, pacer: Pacer) -> None:
        self._max_samples = capacity.max_samples
        self._device_runs_ahead = capacity.device == "cuda"
        self._wait_seconds = 0.0  # How long the GPU stands idle while the host drafts and prepares a step.
        self._latest_wait_seconds = 0.0
        self._cache = cache
        self._pacer = pacer
        self._model = DraftModelScheduler(capacity, cache.pool.filled_by_draft) if capacity.draft_cache else None

    def schedule(self, plan: StepPlan) -> None:
        """Add budgets and thresholds to a step that has only decodes."""
        allowed = self._pacer.allowed_seconds(plan.work)
        seconds = self._seconds_by_draft_length(plan.work, allowed)
        if len(seconds) == 1:
            return
        forecast = self._model.schedule(plan, seconds, allowed) if self._model else Forecast()
        plain = seconds[0]
        premium = max(DRAFT_PREMIUM, forecast.speedup)
        needed = [premium * (after - before) / plain for before, after in itertools.pairwise(seconds)]
        if forecast.is_trial:
            needed[0] = 0.0
        plan.step.min_acceptance = needed[: forecast.longest_draft]
        plan.step.min_batch_gain = premium * plan.work.rows * self._wait_seconds / plain
        for sequence in plan.sequences:
            self._grant_budget(plan, sequence, can_block=plain >= LONG_STEP_SECONDS)

    def begin(self, plan: StepPlan) -> None:
        """Called for every step, once the results of all earlier steps are in."""
        if self._model:
            self._model.begin(plan)

    def commit(self, plan: StepPlan, result: StepResult) -> None:
        """Learn from the step's result, and take back the part of each budget that was not accepted."""
        if self._model:
            self._model.observe(plan, result, plain_seconds=self._pacer.seconds(plan.work))
        if not plan.step.draft_budget:
            return
        if self._device_runs_ahead:
            self._observe_wait(plan, result)
        for sequence, row, tokens in zip(plan.sequences, plan.step.decodes, result.tokens, strict=True):
            if sequence.is_running:
                accepted = len(tokens) - 1
                sequence.computed -= plan.step.draft_budget.get(row, 0) - accepted
        plan.work = plan.work.with_drafts(result.drafted)

    def observe_answer(self, sequence: Sequence) -> None:
        if self._model:
            self._model.observe_answer(sequence.output_tokens)

    def _observe_wait(self, plan: StepPlan, result: StepResult) -> None:
        """Only drafts from the host make a GPU wait. The shorter of the last two waits is used, to ignore outliers."""
        if result.draft_lengths and not plan.step.draft_work:
            self._wait_seconds = min(result.idle_seconds, self._latest_wait_seconds)
            self._latest_wait_seconds = result.idle_seconds
        else:
            self._wait_seconds *= WAIT_DECAY

    def _seconds_by_draft_length(self, decodes: Work, allowed: float) -> list[float]:
        """The step's time if every row checks 0, 1, ... drafted tokens, up to the longest draft that could pay."""
        seconds = [self._pacer.seconds(decodes)]
        for length in range(1, min(MAX_DRAFT_TOKENS + 1, self._max_samples // decodes.rows)):
            after = self._pacer.seconds(decodes.with_drafts(length * decodes.rows))
            if after > allowed or DRAFT_PREMIUM * (after - seconds[-1]) >= MAX_REQUIRED_ACCEPTANCE * seconds[0]:
                break
            seconds.append(after)
        return seconds

    def _grant_budget(self, plan: StepPlan, sequence: Sequence, can_block: bool) -> None:
        longest = len(plan.step.min_acceptance)
        left = sequence.max_length - sequence.computed
        wanted = min(longest, left - (1 if can_block else END_MARGIN))
        blocks_to_spare = self._cache.available > len(plan.sequences)
        if sequence.computed + wanted > sequence.slots and blocks_to_spare:
            plan.step.blocks.append(self._cache.append_block(sequence))
        budget = min(wanted, sequence.slots - sequence.computed)
        if budget > 0:
            plan.step.draft_budget[sequence.row] = budget
            sequence.computed += budget
            if can_block and left - budget < longest + END_MARGIN:
                plan.blocks_next_step = True
