"""Computes a draft head's logits, over as little of the vocabulary as pays.

A large LM head costs several times as much as the rest of a head's pass. Tokenizers number their tokens roughly by
frequency, so most text needs only a prefix of the vocabulary. The sequences' own recent tokens show how large a prefix:
text in a language whose tokens come late gets the whole vocabulary. A token that is left out is only never guessed.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chairlift.engine.model.draft_head import DraftHead, VocabularyPrefix
from chairlift.engine.runner.recordings import RecordedSampler, Recordings
from chairlift.kernels.interface import Rows

RECENT_TOKENS = 256  # How many tokens, from the ends of all drafting sequences together, the choice is based on.
# Trades a prefix's cost against its coverage, the share of recent tokens that lie in it. With drafts of 3 tokens,
# a pass that is longer by 1% of a step loses as much speed as 2% less coverage does.
COVERAGE_PER_STEP = 2.0
LEFT_OUT_LOGIT = -1e9


class DraftVocabulary:
    """The logits go to the sampler's buffer under the model's token ids, so both models use the same random draws."""

    def __init__(self, head: DraftHead, hidden: Rows, sampler: RecordedSampler) -> None:
        """`hidden` is the buffer that each pass leaves the LM head's input in."""
        kernels = head.decoder.kernels
        max_rows = len(hidden.data)
        self._kernels = kernels
        self._hidden = hidden
        self._prefixes = head.lm_heads
        self._token_ids = head.token_ids
        self._logits = sampler.logits
        has_own_ids = head.token_ids is not None
        self._scores = kernels.matrix(max_rows, head.lm_heads[-1].size, torch.float32) if has_own_ids else self._logits
        self._recordings = [Recordings(kernels, max_rows) for _ in self._prefixes]
        self._chosen = len(self._prefixes) - 1  # An index into `_prefixes`.

    def record(self, is_memory_trial: bool) -> None:
        for prefix, recordings in zip(self._prefixes, self._recordings, strict=True):
            recordings.record(functools.partial(self._project, prefix), is_memory_trial)

    def choose(self, sequences: Sequence[Sequence[int]]) -> None:
        """Choose the prefix for one step, in which sequences with these tokens draft."""
        if len(self._prefixes) > 1 and sequences:
            count = max(1, RECENT_TOKENS // len(sequences))
            recent = np.concatenate([tokens[-count:] for tokens in sequences])
            values = [(recent < each.size).mean() - COVERAGE_PER_STEP * each.step_share for each in self._prefixes]
            self._chosen = int(np.argmax(values))

    def compute_logits(self, rows: int) -> None:
        self._recordings[self._chosen].replay(rows)
        logits = self._logits[:rows]
        if self._token_ids is None:
            logits[:, self._prefixes[self._chosen].size :].fill_(LEFT_OUT_LOGIT)
        else:
            logits.fill_(LEFT_OUT_LOGIT).index_copy_(1, self._token_ids, self._scores[:rows])

    def _project(self, prefix: VocabularyPrefix, bucket: int) -> Tensor:
        live = self._hidden.live
        start = 0
        for part in prefix.parts:
            scores = self._scores[:bucket, start : start + part.outputs]
            self._kernels.project(Rows(self._hidden.data[:bucket], live), part, Rows(scores, live))
            start += part.outputs
        return self._scores
