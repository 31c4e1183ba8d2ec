"""Decides when the draft model runs, and for which sequences, from what it costs and how often it is right.

The draft model prefills a prompt only once the answer has begun and drafts are expected to save time. So it
delays no first token, and never runs for a batch too large to gain. Its chunks fit the latency target.
A draft head is scheduled like a draft model that never has to prefill, because the model's own steps feed it.
A "plain" step is one without drafts. A "guess" is one drafted token. A "row" is a sequence's place in the batch.
"""

import bisect
from typing import NamedTuple

from chairlift.engine.messages import MAX_DRAFT_TOKENS, MAX_GUESSED_TOKENS, Capacity, DraftWork, StepResult
from chairlift.engine.scheduling.costs import CostModel, Costs, Work
from chairlift.engine.scheduling.pacing import MIN_TRUSTED_TOKENS
from chairlift.engine.scheduling.sequence import Sequence
from chairlift.engine.scheduling.step_plan import StepPlan

# The forecast speedup that the draft model needs. Both exceed 1, since forecasts err and n-gram drafts give some
# speedup anyway. Starting needs more than continuing, so that the model does not prefill only to stop again.
SPEEDUP_TO_START = 1.25
SPEEDUP_TO_CONTINUE = 1.1
PASS_PREMIUM = 1.5  # An extra draft pass must save this many times its cost. Tuned on recorded model output.

# While the draft model seems not to pay, it runs in occasional trials, to find out whether that is still so.
TRIAL_SHARE = 0.005  # Each step saves this share of its time for trials.
MAX_TRIAL_CREDIT_STEPS = 0.75  # The most time that can be saved up, measured in plain steps.

# The acceptance rate is a running average, over between MIN_GUESSES and MAX_GUESSES recent guesses.
INITIAL_ACCEPTANCE = 0.7
MIN_GUESSES = 10.0
MAX_GUESSES = 200.0
GUESS_COUNT_DECAY = 0.99  # Each step without the draft model shrinks the count, so a trial's few guesses matter.

# The expected length of an answer is a running average too.
INITIAL_ANSWER_TOKENS = 128.0
ANSWER_LEARNING_RATE = 0.2


class Forecast(NamedTuple):
    speedup: float = 1.0  # Compared with plain decoding.
    longest_draft: int = MAX_DRAFT_TOKENS  # The longest draft that the latency target leaves time for.
    is_trial: bool = False  # The step must verify drafts even though they seem not to pay, to measure their cost.


class DraftModelScheduler:
    def __init__(self, capacity: Capacity, filled_blocks: set[int]) -> None:
        self._capacity = capacity
        self._cost_model = CostModel()
        self._cost_model.costs = Costs()  # The draft model counts as free until it has been measured.
        self._acceptance = INITIAL_ACCEPTANCE
        self._guess_count = MIN_GUESSES  # How many guesses the acceptance rate is averaged over.
        self._mean_answer_tokens = INITIAL_ANSWER_TOKENS  # The average length of recent answers.
        self._trial_credit_steps = MAX_TRIAL_CREDIT_STEPS  # The time that is saved up for trials, in plain steps.
        self._is_worthwhile = True
        self._cached_tokens = [0] * capacity.max_num_seqs  # How many of each row's tokens the draft model has cached.
        self._filled_counts = [0] * capacity.max_num_seqs  # How many of each row's blocks are in `_filled_blocks`.
        # The blocks that the draft model has computed. The block pool removes a block from this set when it reuses it.
        self._filled_blocks = filled_blocks

    def schedule(self, plan: StepPlan, seconds: list[float], max_seconds: float) -> Forecast:
        """Add the draft model's work to the step, which may take `max_seconds` seconds in all.

        `seconds` is the target model's time for the step if every row checks 0, 1, ... drafted tokens.
        """
        for sequence in plan.sequences:
            if self._capacity.draft_cache == "head":
                self._cached_tokens[sequence.row] = sequence.computed - 1
            elif self._capacity.draft_cache == "paged":
                self._skip_filled_blocks(sequence)
        pass_seconds = self._cost_model.costs.seconds(plan.work)
        speedup = self._speedup(seconds, pass_seconds, max_seconds, drafting_share=1.0)
        token_seconds = seconds[0] / plan.work.rows
        saved_seconds_per_token = token_seconds * (1 - 1 / speedup)
        chosen = [each for each in plan.sequences if self._repays_prefill(each, saved_seconds_per_token)]
        if len(chosen) < plan.work.rows:
            speedup = self._speedup(seconds, pass_seconds, max_seconds, drafting_share=len(chosen) / plan.work.rows)
        self._is_worthwhile = speedup >= (SPEEDUP_TO_CONTINUE if self._is_worthwhile else SPEEDUP_TO_START)
        if not self._is_worthwhile:
            chosen = self._choose_for_trial(plan.sequences, self._trial_credit_steps * seconds[0])

        min_gain = PASS_PREMIUM * speedup * pass_seconds / token_seconds
        work = DraftWork(chunks=[], rows={}, acceptance=self._acceptance, min_gain=min_gain)
        for sequence in sorted(chosen, key=self._tokens_behind):
            self._add_to_first_pass(plan, work, sequence, spare_seconds=max_seconds - seconds[1])
        if not work.rows and not work.chunks:
            return Forecast()
        plan.step.draft_work = work
        first_pass_seconds = self._cost_model.costs.seconds(plan.draft_model_work)
        total_seconds = [
            first_pass_seconds + min(drafted, MAX_GUESSED_TOKENS - 1) * pass_seconds + target
            for drafted, target in enumerate(seconds[1:])
        ]
        longest_draft = bisect.bisect(total_seconds, max_seconds)
        if self._capacity.device != "cpu":  # A GPU's draft holds only the draft model's guesses.
            longest_draft = min(longest_draft, MAX_GUESSED_TOKENS)
        return Forecast(speedup, longest_draft, is_trial=not self._is_worthwhile)

    def begin(self, plan: StepPlan) -> None:
        """As the step starts, note that its first draft pass computes each drafting row up to the row's last token."""
        for new in plan.step.new_requests:
            self._cached_tokens[new.row] = self._filled_counts[new.row] = 0
        work = plan.step.draft_work
        if not work:
            return
        block_size = self._capacity.block_size
        for sequence in plan.sequences:
            if sequence.is_running and sequence.row in work.rows:
                self._cached_tokens[sequence.row] = len(sequence.tokens)
                filled = min(len(sequence.tokens) // block_size, sequence.cached_blocks)
                self._filled_blocks.update(sequence.blocks[self._filled_counts[sequence.row] : filled])
                self._filled_counts[sequence.row] = filled

    def observe(self, plan: StepPlan, result: StepResult, plain_seconds: float) -> None:
        """`plain_seconds` is what the step would have taken without drafts."""
        first_pass = plan.draft_model_work
        for number, measured in enumerate(result.draft_passes[:2]):  # Later passes are like the second.
            context = first_pass.context * measured.rows // first_pass.rows
            pairs = first_pass.pairs * measured.tokens // first_pass.tokens if number == 0 else 0
            self._cost_model.observe(Work(measured.tokens, measured.rows, context, pairs), measured.seconds)
        guesses = result.right_guesses + result.wrong_guesses
        self._acceptance += (result.right_guesses - guesses * self._acceptance) / (self._guess_count + guesses)
        self._guess_count = min(self._guess_count + guesses, MAX_GUESSES)
        if not self._is_worthwhile and plan.step.draft_work:
            seconds = result.seconds + sum(each.seconds for each in result.draft_passes)
            steps_gained = sum(map(len, result.tokens)) / len(result.tokens)
            self._trial_credit_steps += min(0.0, steps_gained - seconds / plain_seconds)
        elif not self._is_worthwhile:
            self._trial_credit_steps = min(self._trial_credit_steps + TRIAL_SHARE, MAX_TRIAL_CREDIT_STEPS)
            self._guess_count = max(MIN_GUESSES, GUESS_COUNT_DECAY * self._guess_count)

    def observe_output_length(self, tokens: int) -> None:
        self._mean_answer_tokens += ANSWER_LEARNING_RATE * (tokens - self._mean_answer_tokens)

    def _speedup(self, seconds: list[float], pass_seconds: float, max_seconds: float, drafting_share: float) -> float:
        """The speedup if this share of the rows had drafts of the best fixed length. Real drafts do a little better."""
        plain_seconds = seconds[0]
        best_speedup = 1.0
        expected_tokens = 1.0
        for length in range(1, min(len(seconds), MAX_GUESSED_TOKENS + 1)):
            expected_tokens += drafting_share * self._acceptance**length
            total_seconds = plain_seconds + drafting_share * (seconds[length] - plain_seconds) + length * pass_seconds
            if total_seconds <= max_seconds:
                best_speedup = max(best_speedup, expected_tokens * plain_seconds / total_seconds)
        return best_speedup

    def _repays_prefill(self, sequence: Sequence, saved_seconds: float) -> bool:
        """Whether the draft model should catch up with the sequence, if each remaining token saves `saved_seconds`.

        An answer that is already longer than recent answers is assumed to be half done.
        """
        output_tokens = sequence.output_tokens
        expected_left = max(self._mean_answer_tokens - output_tokens, output_tokens)
        tokens_left = min(expected_left, sequence.max_length - len(sequence.tokens))
        costs = self._cost_model.costs
        catching_up = Work().with_chunk(self._cached_tokens[sequence.row], self._tokens_behind(sequence))
        return costs.seconds(catching_up) - costs.step < saved_seconds * tokens_left

    def _choose_for_trial(self, sequences: list[Sequence], seconds: float) -> list[Sequence]:
        """The sequences that the draft model can catch up with in this time. The last one may not fit completely."""
        chosen = []
        work = Work()
        seconds_left = seconds
        for sequence in sorted(sequences, key=self._tokens_behind):
            if seconds_left <= 0:
                break
            chosen.append(sequence)
            work = work.with_chunk(self._cached_tokens[sequence.row], self._tokens_behind(sequence))
            seconds_left = seconds - self._cost_model.costs.seconds(work)
        return chosen

    def _add_to_first_pass(self, plan: StepPlan, work: DraftWork, sequence: Sequence, spare_seconds: float) -> None:
        """Add as many of the sequence's tokens to the first pass as fit in the spare time."""
        planned = plan.draft_model_work
        start = self._cached_tokens[sequence.row]
        tokens_behind = self._tokens_behind(sequence)

        def seconds_with(count: int) -> float:
            return self._cost_model.costs.seconds(planned.with_chunk(start, count))

        trusted_tokens = max(MIN_TRUSTED_TOKENS, 2 * self._cost_model.largest_step_tokens)
        count = min(tokens_behind, min(trusted_tokens, self._capacity.max_num_batched_tokens) - planned.tokens)
        if seconds_with(count) > spare_seconds:
            count = bisect.bisect(range(1, count + 1), spare_seconds, key=seconds_with)
        if count == tokens_behind:
            work.rows[sequence.row] = start
        else:
            count = min(count, len(sequence.tokens) - 1 - start)  # A chunk holds only known tokens, and never the last.
            if count <= 0:
                return
            work.chunks.append((sequence.row, start, count))
            self._cached_tokens[sequence.row] += count
        plan.draft_model_work = planned.with_chunk(start, count)

    def _skip_filled_blocks(self, sequence: Sequence) -> None:
        """Skip the blocks that this sequence shares with another, if the draft model has already computed them."""
        block_size = self._capacity.block_size
        shared_blocks = min(sequence.cached_blocks, (len(sequence.tokens) - 1) // block_size)
        row = sequence.row
        for index in range(self._cached_tokens[row] // block_size, shared_blocks):
            if sequence.blocks[index] not in self._filled_blocks:
                break
            self._cached_tokens[row] = (index + 1) * block_size

    def _tokens_behind(self, sequence: Sequence) -> int:
        """How many tokens the draft model lags the target by, at most: unverified drafts count as accepted."""
        return sequence.computed - self._cached_tokens[sequence.row]
