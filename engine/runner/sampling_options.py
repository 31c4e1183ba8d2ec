"""The sampling options of each row (running sequence), on the host, in the columns that `kernels/fields.py` names."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.messages import MAX_GUESSED_TOKENS, NewRequest
from chairlift.engine.runner.constraint import Constraint
from chairlift.kernels import fields

GREEDY_BELOW_TEMPERATURE = 1e-5  # Dividing by a smaller temperature could overflow.


def random_key(seed: int, choice: int) -> tuple[int, int]:
    """Two 24-bit numbers, which seed the sampling (see `kernels/noise.py`) of one of a request's `n` choices."""
    digest = hashlib.sha256(f"{seed} {choice}".encode()).digest()
    return int.from_bytes(digest[:3]), int.from_bytes(digest[3:6])


def bias_entries(new: NewRequest) -> tuple[list[int], list[float]]:
    """Tokens and their biases: first `logit_bias`, then bans on the end tokens, which apply until `min_tokens`."""
    tokens = list(new.options.logit_bias)
    biases = list(new.options.logit_bias.values())
    if new.options.min_tokens > new.generated:
        tokens += new.rules.eos_token_ids
        biases += [-math.inf] * len(new.rules.eos_token_ids)
    return tokens, biases


def request_prompt_logprobs(inputs: NDArray[np.float32]) -> None:
    """Make the sampler report the next prompt token's log-probability at these positions, and not draw a token."""
    inputs[:, fields.GIVEN] = 1
    inputs[:, fields.WANTS_LOGPROB] = 1
    inputs[:, fields.ADJUSTED] = 0


class SamplingOptions:
    def __init__(self, rows: int) -> None:
        self._options = np.zeros((rows, fields.INPUTS), np.float32)
        self._min_lengths = np.zeros(rows, np.int64)  # The length, with the prompt, at which a row may end.
        self._end_token_counts = np.zeros(rows, np.float32)
        self._rows_with_min_tokens: set[int] = set()

    def set_row(self, new: NewRequest) -> None:
        options = new.options
        prompt_length = len(new.tokens) - new.generated
        is_masked = Constraint.needed(new)
        is_below_min = options.min_tokens > new.generated
        has_penalty = (options.repetition_penalty, options.presence_penalty, options.frequency_penalty) != (1, 0, 0)
        key_low, key_high = random_key(options.seed, new.choice)
        values = {
            fields.TEMPERATURE: options.temperature if options.temperature >= GREEDY_BELOW_TEMPERATURE else 0,
            fields.TOP_K: options.top_k,
            fields.TOP_P: options.top_p,
            fields.MIN_P: options.min_p,
            fields.KEY_LOW: key_low,
            fields.KEY_HIGH: key_high,
            fields.WANTS_LOGPROB: options.logprobs,
            fields.TOP_LOGPROBS: options.top_logprobs,
            fields.ADJUSTED: has_penalty or bool(options.logit_bias) or is_below_min or is_masked,
            fields.REPETITION: options.repetition_penalty,
            fields.PRESENCE: options.presence_penalty,
            fields.FREQUENCY: options.frequency_penalty,
            fields.PROMPT_LENGTH: prompt_length,
            fields.BIASES: len(options.logit_bias),
            fields.MASKED: is_masked,
        }
        self._options[new.row, list(values)] = list(values.values())
        self._min_lengths[new.row] = prompt_length + options.min_tokens
        self._end_token_counts[new.row] = len(new.rules.eos_token_ids)
        if is_below_min:
            self._rows_with_min_tokens.add(new.row)
        else:
            self._rows_with_min_tokens.discard(new.row)

    def adjusts_logits(self, row: int) -> bool:
        return bool(self._options[row, fields.ADJUSTED])

    def is_near_min_length(self, row: int, length: int) -> bool:
        """Whether the length is so near `min_tokens` that the ban on end tokens depends on unverified drafts."""
        margin = 2 * (1 + MAX_GUESSED_TOKENS)  # Two steps may be in flight.
        return row in self._rows_with_min_tokens and abs(self._min_lengths.item(row) - length) <= margin

    def for_samples(self, rows: NDArray[np.integer], positions: NDArray[np.integer]) -> NDArray[np.float32]:
        """The sampler's input, [samples, fields.INPUTS]. A sample is the logits at one of these rows and positions."""
        inputs: NDArray[np.float32] = self._options[rows]
        if self._rows_with_min_tokens:
            is_below_min = positions + 1 < self._min_lengths[rows]
            inputs[is_below_min, fields.BIASES] += self._end_token_counts[rows[is_below_min]]  # Turns on the bans.
        return inputs
