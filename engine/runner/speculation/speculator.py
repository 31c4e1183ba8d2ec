"""The `Drafter` of an engine that speculates. It gets each step's drafts from the host or the device, and checks them.

A guess is one proposed token, from any source, and a draft is the guesses for one row (a sequence in the batch).
A guesser runs the draft model, which may be a small model or a draft head. `Step.draft_work` asks for such a run.

With each step, the scheduler sends each row's budget (its longest draft), and the chance of acceptance that each
guess needs. A draft's gain is its expected number of accepted tokens, less the cost of checking them, also in tokens.

A GPU normally gets its next step while it runs one. Drafting on the host stalls it twice: the step with the drafts
waits for the previous step's tokens, and the step after it waits for the count of accepted drafts. So the drafts must
gain `Step.min_batch_gain` for each of those two waits.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chairlift.engine.messages import Capacity, NewRequest, Step, StepResult
from chairlift.engine.model.model import Model
from chairlift.engine.runner.in_flight import InFlightStep, RequestState
from chairlift.engine.runner.input_batch import InputBatch, PreparedInputs
from chairlift.engine.runner.packed_inputs import upload
from chairlift.engine.runner.speculation.drafter import NO_DRAFTS, Drafts
from chairlift.engine.runner.speculation.earlier_outputs import EarlierOutputs
from chairlift.engine.runner.speculation.guessing_model import GuessingModel, TimedPass
from chairlift.engine.runner.speculation.ngram import NgramMatcher
from chairlift.engine.runner.speculation.on_device import NO_TOKEN, DeviceGuesser
from chairlift.engine.runner.speculation.on_host import HostGuesser
from chairlift.engine.runner.speculation.row_draft import RowDraft, common_prefix_length
from chairlift.engine.runner.speculation.tentative_states import TentativeStates
from chairlift.kernels import fields
from chairlift.kernels.paging import BLOCK_SIZE

MAX_SEARCHED_TOKENS = 1 << 20  # All rows together search this many tokens for n-grams, which takes 1 or 2 ms.
GAIN_ESTIMATE_ROWS = 16  # The gain of a large batch is estimated from about this many rows.


def drafts_on_device(capacity: Capacity) -> bool:
    return capacity.device != "cpu"


class InFlightDrafts(NamedTuple):
    """The drafts of a step that has not ended, and the draft model's passes that made them."""

    drafts: Drafts
    passes: list[TimedPass]


class Speculator:
    def __init__(
        self, batch: InputBatch, capacity: Capacity, draft_model: GuessingModel | None, is_sharded: bool
    ) -> None:
        self._batch = batch
        self._capacity = capacity
        self._device = batch.tables.device
        self._is_tensor_parallel = is_sharded
        # The scheduler keeps the recurrent state at the end of each full block, so a draft must not cross one.
        self._stops_at_block_edges = capacity.has_recurrent_cache
        self._draft_model = draft_model
        self._host_guesser = None
        self._device_guesser = None
        if draft_model and drafts_on_device(capacity):
            self._device_guesser = DeviceGuesser(draft_model, batch, self._stops_at_block_edges)
        elif draft_model:
            self._host_guesser = HostGuesser(draft_model, batch.tables)
        self._tentative_states: TentativeStates | None = None
        self._states: dict[int, RequestState] = {}  # The sequence in each row.
        self._ngrams: dict[int, NgramMatcher] = {}  # The matcher of each row that has had a draft budget.
        self._earlier_outputs = EarlierOutputs()  # Other requests' outputs, which n-grams are also looked up in.
        self._rejections = self._device.zeros((capacity.max_num_seqs,), torch.int32)  # See `Drafts.rejected_counts`.
        self._in_flight: deque[InFlightDrafts] = deque()

    def instrument(self, model: Model) -> Model:
        """A copy of the model whose forward pass also saves the activations that drafting needs."""
        if self._draft_model:
            model = self._draft_model.instrument(model)
        if not self._capacity.has_recurrent_cache:
            return model
        self._tentative_states = TentativeStates(model, self._batch, self._capacity.max_samples)
        return self._tentative_states.model

    def record(self, caches: list[Tensor], draft_caches: list[Tensor], is_memory_trial: bool) -> None:
        """Capture drafting's kernels, as CUDA graphs on a GPU. A memory trial only measures the peak memory."""
        if self._tentative_states and not is_memory_trial:
            self._tentative_states.record(caches)
        if self._draft_model:
            self._draft_model.record(caches, draft_caches, is_memory_trial)

    def add_request(self, new: NewRequest, state: RequestState) -> None:
        self._states[new.row] = state
        self._ngrams.pop(new.row, None)
        self._earlier_outputs.add_request(new, state)
        if self._draft_model:
            self._draft_model.add_request(new, state)

    def must_wait(self, step: Step) -> bool:
        """Whether `step` cannot be prepared until the running step has returned its tokens."""
        running_drafts = self._in_flight[-1].drafts
        if running_drafts.lengths and running_drafts.on_device is None:
            return True
        if step.draft_work:
            return self._host_guesser is not None
        if not step.draft_budget:
            return False
        # The running step has not returned its tokens, so estimate the gain by drafting from the tokens that we have.
        stride = max(1, len(step.draft_budget) // GAIN_ESTIMATE_ROWS)
        estimate = self._draft_on_host(step, list(step.draft_budget)[::stride])
        return stride * total_gain(estimate) > 2 * step.min_batch_gain  # Neither of the two waits is paid for yet.

    def draft(self, step: Step) -> Drafts:
        self._earlier_outputs.store_ended_sequences(step)
        rejections = self._previous_rejections(step)
        if step.draft_work and self._device_guesser:
            budgets = {row: budget for row, budget in step.draft_budget.items() if self._can_draft(row)}
            drafts = self._device_guesser.draft(step.draft_work, budgets, step.min_acceptance, rejections)
        elif (step.draft_budget or step.draft_work) and not self._in_flight:
            drafts = self._send_to_device(step, self._draft_on_host(step, step.draft_budget))
        else:
            drafts = NO_DRAFTS
        if rejections is not None:
            drafts = drafts._replace(rejected_counts=rejections)
        self._in_flight.append(InFlightDrafts(drafts, self._draft_model.take_passes() if self._draft_model else []))
        return drafts

    def verify(self, inputs: PreparedInputs, output: Tensor) -> None:
        """Count accepted tokens on the device, where the next step and the recurrent states' update need the count."""
        drafts = self._in_flight[-1].drafts
        if not drafts.lengths or (drafts.on_device is None and not self._tentative_states):
            return
        accepted_counts = self._count_accepted(drafts, inputs.draft_samples, output)
        if drafts.on_device is not None:
            rows, draft_lengths = upload(self._device, np.array([list(drafts.lengths), list(drafts.lengths.values())]))
            self._rejections.zero_().index_copy_(0, rows, (draft_lengths - accepted_counts).int())
        if self._tentative_states:
            self._tentative_states.commit(inputs.draft_samples, accepted_counts)

    def accept(self, in_flight: InFlightStep, result: StepResult) -> Mapping[int, range]:
        drafts, passes = self._in_flight.popleft()
        for timed_pass in passes:
            result.draft_passes.append(timed_pass.measured())
            result.idle_seconds -= result.draft_passes[-1].seconds
        if in_flight.step.draft_work and self._host_guesser:
            self._host_guesser.observe(in_flight, result)
        return self._accept_drafts(drafts, in_flight, result) if drafts.lengths else {}

    def _can_draft(self, row: int) -> bool:
        state = self._states[row]
        # A sequence that has failed or has drawn an end token runs one more step, before the scheduler hears of it.
        if state.failure or state.tokens[-1] in state.eos_token_ids:
            return False
        # Under tensor parallelism only the first rank follows constraints, so the ranks' drafts would differ.
        return state.constraint is None or (state.constraint.can_draft and not self._is_tensor_parallel)

    def _draft_on_host(self, step: Step, rows: Iterable[int]) -> dict[int, RowDraft]:
        drafts = {}
        max_searched = MAX_SEARCHED_TOKENS // len(step.decodes)
        for row in rows:
            state = self._states[row]
            budget = step.draft_budget[row]
            if self._stops_at_block_edges:
                budget = min(budget, -len(state.tokens) % BLOCK_SIZE)
            if budget and self._can_draft(row):
                if row not in self._ngrams:
                    self._ngrams[row] = NgramMatcher(self._earlier_outputs.text_for(row))
                with state.isolating_errors():
                    ngrams = self._ngrams[row].look_ahead(state.tokens, max_searched)
                    drafts[row] = RowDraft(state, ngrams, step.min_acceptance[:budget])
        if step.draft_work and self._host_guesser:
            self._host_guesser.extend(step.draft_work, self._states, drafts)
        for draft in drafts.values():
            with draft.state.isolating_errors():
                draft.add_guesses_without_model()
        return drafts

    def _send_to_device(self, step: Step, drafts: Mapping[int, RowDraft]) -> Drafts:
        if total_gain(drafts) <= step.min_batch_gain:  # The first wait is past, but these would not repay the second.
            return NO_DRAFTS
        tokens = {row: draft.tokens for row, draft in drafts.items() if draft.tokens}
        for row, drafted in tokens.items():
            self._batch.tables.set_draft(row, len(self._states[row].tokens), drafted)
        return Drafts(lengths={row: len(drafted) for row, drafted in tokens.items()}, read=lambda: tokens)

    def _previous_rejections(self, step: Step) -> Tensor | None:
        if not self._in_flight or self._in_flight[-1].drafts.on_device is None:
            return None
        for new in step.new_requests:  # A new sequence takes this row, so clear the previous one's rejections.
            self._rejections[new.row].zero_()
        return self._rejections

    def _count_accepted(self, drafts: Drafts, draft_samples: Mapping[int, range], output: Tensor) -> Tensor:
        """On the device, the number of accepted tokens in each draft, as int32."""
        drafted = drafts.on_device
        if drafted is None:
            padded = np.full((len(drafts.lengths), max(drafts.lengths.values())), NO_TOKEN, np.float32)
            for padded_row, tokens in zip(padded, drafts.read().values(), strict=True):
                padded_row[: len(tokens)] = tokens
            drafted = upload(self._device, padded)
        first_samples = np.array([samples.start for samples in draft_samples.values()])
        sample_indices = first_samples[:, None] + np.arange(drafted.shape[1])
        drawn = output[:, fields.TOKEN][upload(self._device, sample_indices.clip(max=len(output) - 1))]
        return (drawn == drafted).cumprod(1).sum(1, dtype=torch.int32)

    def _accept_drafts(self, drafts: Drafts, in_flight: InFlightStep, result: StepResult) -> dict[int, range]:
        """For each row, the samples to keep: one for each accepted token and one more, but none past an end token."""
        drafted = drafts.read()
        drawn: list[int] = in_flight.output[:, fields.TOKEN].astype(np.int64).tolist()
        accepted_samples = {}
        for index, row in enumerate(in_flight.step.decodes):
            if row not in drafted:
                continue
            draft = drafted[row]
            state = in_flight.states[index]
            samples = in_flight.inputs.draft_samples[row]
            accepted_count = common_prefix_length(draft, drawn[samples.start : samples.stop])
            result.draft_lengths[index] = drafts.lengths[row]
            if self._states[row] is state:  # Otherwise another sequence has taken the row.
                self._batch.computed[row] -= drafts.lengths[row] - accepted_count
            if drafts.on_device is not None:  # Every token of such a draft is a guess of the draft model.
                result.right_guesses += accepted_count
                result.wrong_guesses += 1 if accepted_count < len(draft) else 0
            eos_offsets = (offset for offset in range(accepted_count) if draft[offset] in state.eos_token_ids)
            last_kept = next(eos_offsets, accepted_count)
            accepted_samples[row] = samples[: last_kept + 1]
        return accepted_samples


def total_gain(drafts: Mapping[int, RowDraft]) -> float:
    return sum(draft.gain for draft in drafts.values())
