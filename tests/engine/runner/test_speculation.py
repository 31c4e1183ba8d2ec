"""When speculative decoding is worth making a GPU wait. The device and the clock are simulated."""

import pytest

from tests.support.engines import random_prompt
from tests.support.simulated_gpu import Times, simulate

ROWS = 16
LENGTH = 120
TIMES = Times()


def fresh(seed):
    """No token comes twice, so nothing is drafted."""
    tokens = list(range(1000 * seed, 1000 * seed + 20 + LENGTH))
    return tokens[:20], tokens[20:]


def quoting(seed):
    text = random_prompt(LENGTH, seed, vocabulary=10_000)
    return text, text


def speed_up(requests, times=TIMES):
    """How many times faster drafts make these requests, and the share of steps that wait."""
    plain = simulate(requests, len(requests), times, speculate=False)
    drafting = simulate(requests, len(requests), times)
    assert plain.waits == 0
    assert plain.idle_seconds < 0.01 * plain.seconds
    return (drafting.tokens / drafting.seconds) / (plain.tokens / plain.seconds), drafting.waits / drafting.steps


@pytest.mark.parametrize("rows", [1, ROWS])
def test_a_batch_with_good_drafts_waits_for_them(rows):
    factor, waiting = speed_up([quoting(seed) for seed in range(rows)])
    assert factor > 2
    assert waiting > 0.7


def test_one_pause_of_the_host_does_not_stop_the_drafts():
    undisturbed = simulate([quoting(1)], rows=1, times=TIMES)
    paused = simulate([quoting(1)], rows=1, times=Times(pause=0.1))
    assert paused.idle_seconds > 0.1
    assert paused.steps == undisturbed.steps < LENGTH / 3


def test_one_row_with_good_drafts_does_not_make_a_whole_batch_wait():
    short_quotes = [token for start in range(0, 2 * LENGTH, 8) for token in range(start, start + 4)]
    requests = [(list(range(2 * LENGTH)), short_quotes), *(fresh(seed) for seed in range(1, ROWS))]
    factor, waiting = speed_up(requests)
    assert factor > 0.98
    assert waiting < 0.1
    _, waiting_where_it_is_cheap = speed_up(requests, Times(prepare=1e-6, prepare_row=0))
    assert waiting_where_it_is_cheap > 0.3


def test_the_hosts_preparation_counts_as_idle_time_when_the_device_waits_for_it():
    slow_host = Times(step=1e-3, token=0, context_token=0, prepare=3e-3, prepare_row=0)
    totals = simulate([fresh(1)], rows=1, times=slow_host, speculate=False)
    assert totals.idle_seconds / totals.seconds == pytest.approx(2 / 3, abs=0.02)
