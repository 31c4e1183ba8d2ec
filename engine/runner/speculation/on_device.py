"""Drafts with a draft model or head on a GPU. The guesses stay on the device, so the host need not wait for them.

The host never sees the guesses' probabilities, so it cannot end an unlikely draft early. Instead, the acceptance rate
sets one draft length for all rows (the batch's sequences) of a step.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from chairlift.engine.messages import MAX_GUESSED_TOKENS, DraftWork
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.packed_inputs import upload
from chairlift.engine.runner.speculation.drafter import NO_DRAFTS, Drafts
from chairlift.engine.runner.speculation.guessing_model import DraftRun, GuessingModel
from chairlift.kernels import fields
from chairlift.kernels.paging import BLOCK_SIZE

NO_TOKEN = -1  # Pads a draft on the device. The sampler never draws it, so it is always rejected.


class DeviceGuesser:
    def __init__(self, model: GuessingModel, batch: InputBatch, stops_at_block_edges: bool) -> None:
        self._model = model
        self._batch = batch
        self._stops_at_block_edges = stops_at_block_edges  # Recurrent models save their state at each cache block edge.

    def draft(
        self, work: DraftWork, budgets: Mapping[int, int], min_acceptance: Sequence[float], rejections: Tensor | None
    ) -> Drafts:
        """By row, `budgets` limits a draft's length, and `rejections` counts the previous step's rejected tokens."""
        model = self._model
        length = draft_length(work, min_acceptance[:MAX_GUESSED_TOKENS])
        sequence_lengths = {row: self._batch.computed.item(row) + 1 for row in work.rows}
        options = self._batch.sampling_options
        drafting_lengths = {
            row: end
            for row, end in sequence_lengths.items()
            if budgets.get(row, 0) >= length > 0 and not options.is_near_min_length(row, end)
        }

        runs = [DraftRun(*chunk, samples=0) for chunk in work.chunks]
        for row, cached_tokens in work.rows.items():
            new_tokens = sequence_lengths[row] - cached_tokens
            runs.append(DraftRun(row, cached_tokens, new_tokens, samples=1 if row in drafting_lengths else 0))
        model.load(runs, is_tentative=False, for_host=False, rejections=rejections)
        guesses = [model.run()[:, fields.TOKEN].clone()]
        if not drafting_lengths:
            return NO_DRAFTS

        for drafted in range(1, length):
            cached_drafts = 0 if model.is_recurrent else drafted - 1  # A recurrent model caches no drafted token.
            runs = [
                DraftRun(row, end + cached_drafts, drafted - cached_drafts) for row, end in drafting_lengths.items()
            ]
            model.load(runs, is_tentative=True, for_host=False, rejections=rejections)
            guesses.append(model.run()[:, fields.TOKEN].clone())
        tokens = torch.stack(guesses, dim=1)
        if self._stops_at_block_edges:
            self._cut_at_block_edges(tokens, drafting_lengths, rejections)
        return self._as_drafts(list(drafting_lengths), tokens)

    def _cut_at_block_edges(self, tokens: Tensor, lengths: Mapping[int, int], rejections: Tensor | None) -> None:
        rows, ends = upload(self._model.device, np.array([list(lengths), list(lengths.values())]))
        if rejections is not None:
            ends = ends - rejections[rows]
        positions = ends[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        tokens.masked_fill_(positions % BLOCK_SIZE == 0, NO_TOKEN)

    def _as_drafts(self, rows: list[int], tokens: Tensor) -> Drafts:
        host_copy = self._model.device.read_back(tokens)
        copied = self._model.device.mark()

        def read() -> dict[int, list[int]]:
            copied.synchronize()
            padded_drafts = zip(rows, host_copy.astype(np.int64).tolist(), strict=True)
            return {row: list(takewhile(lambda token: token != NO_TOKEN, padded)) for row, padded in padded_drafts}

        return Drafts(lengths=dict.fromkeys(rows, tokens.shape[1]), read=read, on_device=tokens)


def draft_length(work: DraftWork, min_acceptance: Sequence[float]) -> int:
    """The longest draft that pays off. `min_acceptance` has the chance at which each position is worth verifying."""
    # Drafting the first token costs no extra pass, but each further token must gain enough to repay a draft model pass.
    for drafted, break_even_chance in enumerate(min_acceptance):
        gain = len(work.rows) * (work.acceptance ** (drafted + 1) - break_even_chance)
        if gain <= (work.min_gain if drafted else 0):
            return drafted
    return len(min_acceptance)
