import itertools
import math

import numpy as np
import pytest
import torch

from chairlift.engine.messages import Admission, Step
from chairlift.engine.model.batches import DRAW, BatchBuffers
from chairlift.engine.model.draws import draws, stream_key
from chairlift.engine.protocol import Options
from chairlift.kernels.interface import Rows
from tests.support import oracle
from tests.support.steps import run

VOCABULARY = 5003


def sample(kernels, logits, settings):
    """Tokens, log-probabilities, and the draws that chose them."""
    rows = len(settings)
    buffers = BatchBuffers(kernels.device, rows, rows, positions=2, span_tokens=1)
    options = [Options(seed=row, logprobs=True, **each) for row, each in enumerate(settings)]
    admissions = [Admission(row, [0], 0, each) for row, each in enumerate(options)]
    buffers.load(Step(1, admissions, [], [], [(row, 1) for row in range(rows)]))
    batch = buffers.batch(rows, has_prompts=True)
    on_device = Rows(kernels.matrix(*logits.shape, torch.float32).copy_(logits), batch.sample_count)
    tokens, logprobs = kernels.device.zeros((rows,), torch.int32), kernels.device.zeros((rows,), torch.float32)
    run(kernels, kernels.sample, on_device, batch, tokens, logprobs)
    assert torch.equal(batch.token_table[:, 1], tokens)
    return tokens.tolist(), logprobs.tolist(), batch.sampling[:, DRAW].tolist()


def test_each_row_draws_from_the_distribution_that_transformers_would_leave(kernels):
    choices = {"temperature": [0, 0.6, 1.5], "top_k": [0, 5, 400], "top_p": [1, 0.8], "min_p": [0, 0.05]}
    settings = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    logits = 2 * torch.randn(len(settings), VOCABULARY)
    for row, each, token, logprob, draw in zip(logits, settings, *sample(kernels, logits, settings), strict=True):
        distribution = oracle.sampling_distribution(row, **each)
        assert distribution[token] > 0
        assert distribution[:token].sum() - 1e-5 <= draw <= distribution[: token + 1].sum() + 1e-5
        assert logprob == pytest.approx(float(row.log_softmax(0)[token]), abs=1e-4)


def test_extreme_settings_have_their_plain_meaning(kernels):
    logits = torch.randn(VOCABULARY).expand(4, -1)
    settings = [{"top_k": 2**40}, {"temperature": 1e-40}, {"top_p": 1e-300}, {"min_p": 1}]
    unfiltered, *greedy = sample(kernels, logits, settings)[0]
    assert greedy == [logits[0].argmax()] * 3
    assert unfiltered == sample(kernels, logits[:1], [{}])[0][0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5}], ids=str)
def test_logits_that_are_no_distribution_mark_only_their_own_row(kernels, settings):
    logits = torch.randn(4, VOCABULARY)
    logits[0, 4500], logits[1, 3], logits[2], logits[3, :-1] = math.nan, math.inf, -math.inf, -math.inf
    tokens, logprobs, _ = sample(kernels, logits, [settings] * 4)
    assert all(0 <= token < VOCABULARY for token in tokens)
    assert list(map(math.isnan, logprobs)) == [True, True, True, False]
    assert tokens[3] == VOCABULARY - 1


def test_draws_are_uniform_and_unrelated_across_seeds_and_positions():
    keys = np.array([stream_key(seed) for seed in range(-100, 100)])
    grid = draws(keys[:, None], np.arange(500)[None, :])
    assert np.abs(np.histogram(grid, bins=10, range=(0, 1))[0] / grid.size - 0.1).max() < 0.004
    for one, other in ((grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, :-1], grid[:-1, 1:])):
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.015
