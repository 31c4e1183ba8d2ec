import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch

from chairlift.engine.encoded import OutputRules
from chairlift.engine.messages import NewRequest
from chairlift.engine.protocol import MAX_TOP_LOGPROBS, Options
from chairlift.kernels import fields, noise
from chairlift.kernels.interface import Rows
from tests.support import oracle
from tests.support.steps import buffers_for, run, step_of

VOCABULARY = 5003


class Sampled(NamedTuple):
    tokens: list
    logprobs: list
    seeds: list  # Of the noise that chose the tokens.
    output: torch.Tensor


def sample(kernels, logits, settings, history=(0,), generated=0, masks=None):
    rows = len(settings)
    length = len(history)
    buffers = buffers_for(kernels, rows, rows, length + 1, VOCABULARY)
    rules = OutputRules(grammar=None if masks is None else "a grammar")
    options = [Options(seed=row, logprobs=True, **each) for row, each in enumerate(settings)]
    requests = [NewRequest(row, list(history), length - 1, each, rules, generated) for row, each in enumerate(options)]
    buffers.load(step_of(requests, chunks=[(row, 1) for row in range(rows)]))
    if masks is not None:
        buffers.masks[:] = np.packbits(np.pad(masks, [(0, 0), (0, -VOCABULARY % 32)]), 1, "little").view(np.uint32)
        buffers.send_masks()
    batch = buffers.batch(rows, has_prompts=True)
    out = kernels.device.zeros((rows, fields.OUTPUTS), torch.float32)
    on_device = Rows(kernels.matrix(*logits.shape, torch.float32).copy_(logits), batch.sample_count)
    run(kernels, kernels.sample, on_device, batch, out)
    tokens = out[:, fields.TOKEN].int().tolist()
    assert batch.token_table[:, length].tolist() == tokens
    seeds = [oracle.noise_seed(each.seed, position=length - 1) for each in options]
    return Sampled(tokens, out[:, fields.LOGPROB].tolist(), seeds, out.cpu())


def test_each_row_draws_from_the_distribution_that_transformers_would_leave(kernels):
    choices = {"temperature": [0, 0.6, 1.5], "top_k": [0, 5, 400], "top_p": [1, 0.8], "min_p": [0, 0.05]}
    settings = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    logits = 2 * torch.randn(len(settings), VOCABULARY)
    for row, each, token, logprob, seed in zip(logits, settings, *sample(kernels, logits, settings)[:3], strict=True):
        oracle.assert_drawn_from(oracle.sampling_distribution(row, **each), token, seed)
        assert logprob == pytest.approx(float(row.log_softmax(0)[token]), abs=1e-4)


@pytest.mark.parametrize("masked", [False, True])
def test_penalties_biases_and_masks_change_the_draw_and_not_the_log_probabilities(kernels, masked):
    history = torch.randint(0, 12, (40,)).tolist()
    prompt_length = 30
    settings = 2 * [
        {"repetition_penalty": 1.7},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.7},
        {"logit_bias": {3: 2.0, 4999: 12}},
        {"repetition_penalty": 0.8, "presence_penalty": -1, "frequency_penalty": 1, "logit_bias": {5: -100}},
        {},
    ]
    logits = torch.randn(len(settings), VOCABULARY)
    masks = torch.rand(len(settings), VOCABULARY) < (0.7 if masked else 2)
    logits[:, 12:] -= 12
    results = sample(kernels, logits, settings, history, 40 - prompt_length, masks.numpy() if masked else None)
    for row, mask, each, token, logprob, seed in zip(logits, masks, settings, *results[:3], strict=True):
        adjusted = oracle.adjust(row, history, prompt_length, **each).masked_fill(~mask, -math.inf)
        oracle.assert_drawn_from(adjusted.softmax(0), token, seed)
        assert logprob == pytest.approx(float(row.log_softmax(0)[token]), abs=1e-4)


def test_the_likeliest_tokens_are_listed_in_order_with_ties_by_id(kernels):
    logits = (4 * torch.randn(2, VOCABULARY)).round()
    out = sample(kernels, logits, [{"top_logprobs": MAX_TOP_LOGPROBS}, {"top_logprobs": 1}]).output
    for row, pairs, count in zip(logits, out[:, fields.TOP :], (MAX_TOP_LOGPROBS, 1), strict=True):
        values, tokens = row.log_softmax(0).sort(descending=True, stable=True)
        assert pairs[0 : 2 * count : 2].tolist() == tokens[:count].tolist()
        assert pairs[1 : 2 * count : 2].tolist() == pytest.approx(values[:count].tolist(), abs=1e-4)


def test_extreme_settings_have_their_plain_meaning(kernels):
    logits = torch.randn(VOCABULARY).expand(4, -1)
    settings = [{"top_k": 2**40}, {"temperature": 1e-40}, {"top_p": 1e-300}, {"min_p": 1}]
    unfiltered, *greedy = sample(kernels, logits, settings).tokens
    assert greedy == [logits[0].argmax()] * 3
    assert unfiltered == sample(kernels, logits[:1], [{}]).tokens[0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.5}], ids=str)
def test_logits_that_are_no_distribution_mark_only_their_own_row(kernels, settings):
    logits = torch.randn(4, VOCABULARY)
    logits[0, 4500] = math.nan
    logits[1, 3] = math.inf
    logits[2] = -math.inf
    logits[3, :-1] = -math.inf
    tokens, logprobs, *_ = sample(kernels, logits, [settings] * 4)
    assert all(0 <= token < VOCABULARY for token in tokens)
    assert list(map(math.isnan, logprobs)) == [True, True, True, False]
    assert tokens[3] == VOCABULARY - 1


def test_noise_seeds_are_uniform_and_unrelated_across_seeds_and_positions():
    grid = np.array([oracle.noise_seed(seed, np.arange(500)) for seed in range(-100, 100)]) / 2**32
    assert np.abs(np.histogram(grid, bins=10, range=(0, 1))[0] / grid.size - 0.1).max() < 0.004
    for one, other in ((grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, :-1], grid[:-1, 1:])):
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.015


@pytest.mark.parametrize("spread", [0.1, 4])
def test_filters_are_right_wherever_the_likely_tokens_lie(kernels, spread):
    """A GPU reads only the chunks of a row whose best token passes the filter."""
    settings = [{"top_k": 12, "top_p": 0.9}, {"top_k": 12, "top_p": 1}, {"top_k": 0, "top_p": 0.5}] * 3
    logits = spread * torch.randn(len(settings), VOCABULARY)
    logits[3:6] = logits[3:6].sort().values  # All of them at the end,
    logits[6:, 300:] = -math.inf  # or at the start, as a grammar would leave them.
    tokens, _, seeds, _ = sample(kernels, logits, settings)
    for row, each, token, seed in zip(logits, settings, tokens, seeds, strict=True):
        oracle.assert_drawn_from(oracle.sampling_distribution(row, temperature=1, min_p=0, **each), token, seed)


def test_tokens_are_drawn_as_often_as_their_probabilities_say():
    """The other tests hold both kernel sets to this same noise."""
    tokens = torch.tensor([0, 1, 2, 255, 256, 257, 1024, 5000])
    probabilities = torch.tensor([0.3, 0.02, 0.1, 0.08, 0.25, 0.005, 0.045, 0.2]).double()
    chunks, chunk_of = (tokens // noise.CHUNK_TOKENS).unique(return_inverse=True)
    masses = torch.bincount(chunk_of, probabilities)
    seeds = oracle.noise_seed(0, torch.arange(200_000))[:, None]
    winning_chunks = (masses / oracle.exponentials(seeds, -1 - chunks)).argmax(1, keepdim=True)
    winners = ((chunk_of == winning_chunks) * probabilities / oracle.exponentials(seeds, tokens)).argmax(1)
    expected = len(seeds) * probabilities
    chi_square = ((torch.bincount(winners) - expected) ** 2 / expected).sum()
    assert chi_square < 24.3  # Passed by 999 of 1,000 fair samples, with 7 degrees of freedom.
