"""Decides whether a step drafts, how many drafted tokens each sequence may check, and how likely they must be.

All costs of speculative decoding are weighed here, in tokens. The executor only compares each drafted token's estimated
chance of acceptance with the step's thresholds. A sequence's budget is the number of drafted tokens that it may check.
The whole budget counts as computed until the step's result says how many tokens were accepted.
The `Pacer` predicts a step's time, and says how long the latency target allows a step to take.
"""

import itertools

from chairlift.engine.messages import MAX_DRAFT_TOKENS, Capacity, StepResult
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.draft_model import DraftModelScheduler, Forecast
from chairlift.engine.scheduling.kv_cache.paged_cache import PagedCache
from chairlift.engine.scheduling.pacing import Pacer
from chairlift.engine.scheduling.sequence import Sequence
from chairlift.engine.scheduling.step_plan import StepPlan
from chairlift.engine.settings import OutputSharing

# A drafted token must gain this many times its cost. Time is converted to tokens at the rate of plain decoding, which
# understates the cost, since drafting yields more tokens in the same time.
DRAFT_PREMIUM = 1.3
MAX_REQUIRED_ACCEPTANCE = 0.9  # A token is not drafted if it needs a higher chance than this to repay its cost.
# The scheduler frees a row as it plans the step that takes the sequence to its maximum length. Unverified drafts must
# not make a step look like that one, so a budget leaves room for this step's own token, the next step's, and one more.
END_MARGIN_TOKENS = 3
# Beside a step this long, the time lost by not planning ahead is small. So the scheduler waits, and needs no margin.
LONG_STEP_SECONDS = 0.02
# The time that a GPU idles while the host drafts is measured only at steps that draft on the host. At other steps the
# estimate decays, so that a high estimate cannot stop drafting forever.
IDLE_DECAY = 0.99


class DraftScheduler:
    def __init__(self, capacity: Capacity, cache: PagedCache, pacer: Pacer, share_outputs: OutputSharing) -> None:
        self._share_outputs = share_outputs
        self._max_samples = capacity.max_samples
        self._device_runs_ahead = capacity.device == "cuda"
        self._idle_seconds = 0.0  # How long the GPU stands idle while the host drafts and prepares a step.
        self._latest_idle_seconds = 0.0
        self._cache = cache
        self._pacer = pacer
        self._draft_model = DraftModelScheduler(capacity, cache.pool.filled_by_draft) if capacity.draft_cache else None

    def output_scope(self, sequence: Sequence) -> bytes:
        """`NewRequest.scope`. Outputs are shared as cached prefixes are, unless --share-outputs allows less."""
        is_keyed = sequence.source.key or sequence.source.cache_salt
        may_share = self._share_outputs == "all" or (self._share_outputs == "keyed" and is_keyed)
        return self._cache.scope_hash(sequence) if may_share else b""

    def schedule(self, plan: StepPlan) -> None:
        """Add budgets and thresholds to a step that has only decodes."""
        max_seconds = self._pacer.allowed_seconds(plan.work)
        seconds_by_length = self._seconds_by_draft_length(plan.work, max_seconds)
        if len(seconds_by_length) == 1:
            return
        forecast = self._draft_model.schedule(plan, seconds_by_length, max_seconds) if self._draft_model else Forecast()
        plain_seconds = seconds_by_length[0]
        premium = max(DRAFT_PREMIUM, forecast.speedup)
        min_acceptance = [
            premium * (after - before) / plain_seconds for before, after in itertools.pairwise(seconds_by_length)
        ]
        if forecast.is_trial:  # Draft a token whatever it costs, to measure the draft model's acceptance rate.
            min_acceptance[0] = 0.0
        plan.step.min_acceptance = min_acceptance[: forecast.longest_draft]
        plan.step.min_batch_gain = premium * plan.work.rows * self._idle_seconds / plain_seconds
        for sequence in plan.sequences:
            self._grant_budget(plan, sequence, can_wait_for_result=plain_seconds >= LONG_STEP_SECONDS)

    def begin(self, plan: StepPlan) -> None:
        """Note that the executor begins this step, as the results of all earlier steps are in."""
        if self._draft_model:
            self._draft_model.begin(plan)

    def commit(self, plan: StepPlan, result: StepResult) -> None:
        """Learn from the step's result, and take back the part of each budget that was not accepted."""
        if self._draft_model:
            self._draft_model.observe(plan, result, plain_seconds=self._pacer.seconds(plan.work))
        if not plan.step.draft_budget:
            return
        if self._device_runs_ahead:
            self._observe_idle_time(plan, result)
        for sequence, row, tokens in zip(plan.sequences, plan.step.decodes, result.tokens, strict=True):
            if sequence.is_running:
                accepted = len(tokens) - 1
                sequence.computed -= plan.step.draft_budget.get(row, 0) - accepted
        plan.work = plan.work.with_drafts(result.drafted)

    def observe_output_length(self, sequence: Sequence) -> None:
        """Learn from a finished sequence how long outputs are, which decides whether a draft model's prefill pays."""
        if self._draft_model:
            self._draft_model.observe_output_length(sequence.output_tokens)

    def _observe_idle_time(self, plan: StepPlan, result: StepResult) -> None:
        """A GPU idles for n-gram drafts, which the host makes, but not for the draft model's."""
        if result.draft_lengths and not plan.step.draft_work:
            self._idle_seconds = min(result.idle_seconds, self._latest_idle_seconds)  # This ignores one outlier.
            self._latest_idle_seconds = result.idle_seconds
        else:
            self._idle_seconds *= IDLE_DECAY

    def _seconds_by_draft_length(self, decodes: Work, max_seconds: float) -> list[float]:
        """The step's time if every row checks 0, 1, ... drafted tokens, up to the longest draft that could pay."""
        seconds = [self._pacer.seconds(decodes)]
        for length in range(1, min(MAX_DRAFT_TOKENS + 1, self._max_samples // decodes.rows)):
            step_seconds = self._pacer.seconds(decodes.with_drafts(length * decodes.rows))
            added_seconds = step_seconds - seconds[-1]
            if step_seconds > max_seconds or DRAFT_PREMIUM * added_seconds >= MAX_REQUIRED_ACCEPTANCE * seconds[0]:
                break
            seconds.append(step_seconds)
        return seconds

    def _grant_budget(self, plan: StepPlan, sequence: Sequence, can_wait_for_result: bool) -> None:
        longest_draft = len(plan.step.min_acceptance)
        tokens_left = sequence.max_length - sequence.computed
        wanted_tokens = min(longest_draft, tokens_left - (1 if can_wait_for_result else END_MARGIN_TOKENS))
        has_spare_blocks = self._cache.available > len(plan.sequences)
        # `sequence.slots` is the number of token positions in the sequence's blocks.
        if sequence.computed + wanted_tokens > sequence.slots and has_spare_blocks:
            plan.step.blocks.append(self._cache.append_block(sequence))
        budget = min(wanted_tokens, sequence.slots - sequence.computed)
        if budget > 0:
            plan.step.draft_budget[sequence.row] = budget
            sequence.computed += budget
            if can_wait_for_result and tokens_left - budget < longest_draft + END_MARGIN_TOKENS:
                plan.next_step_waits = True
