"""A request that the executor fails on, or that is slow to handle, costs the others nothing."""

import pytest

from chairlift.engine.runner import masks
from chairlift.engine.runner.constraint import Constraint
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.row_tables import RowTables
from chairlift.engine.runner.speculation.ngram import NgramMatcher
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support.engines import LocalEngine, random_prompt

PREFIX = random_prompt(3 * BLOCK_SIZE)
HEALTHY = {"max_tokens": 40, "temperature": 0.5, "seed": 3, "logit_bias": dict.fromkeys(b"abc", 14.0)}
POISON = 299  # The token that ends the bad request's prompt, and that it has a bias for.
LETTERS = "start: /[a-c]{30}/"
DIGITS = "start: /[0-9]{30}/"

# The method that raises, whether a call of it is for the bad request, and that request's grammar.
FAULTS = {
    "finding its grammar": (Grammars, "constraint_for", lambda new: POISON in new.tokens, DIGITS),
    "setting up its row": (RowTables, "write_biases", lambda row, tokens, biases: POISON in tokens, None),
    "filling its mask": (Constraint, "fill", lambda tokens, *_: POISON in tokens[:-3], DIGITS),
    "drafting for it": (NgramMatcher, "look_ahead", lambda tokens, max_searched: POISON in tokens[:-3], None),
}


def add_healthy(engine):
    return [engine.add(PREFIX, **HEALTHY), engine.add(PREFIX, LETTERS, **HEALTHY)]


@pytest.fixture(scope="module")
def alone(tiny):
    engine = LocalEngine(tiny)
    return engine.finish(*add_healthy(engine))


@pytest.mark.parametrize("fault", FAULTS)
def test_an_exception_fails_only_its_own_request_even_if_others_share_its_prefix(tiny, alone, monkeypatch, fault):
    owner, name, is_for_bad_request, grammar = FAULTS[fault]
    original = getattr(owner, name)

    def faulty(self, *arguments):
        if is_for_bad_request(*arguments):
            raise IndexError("a secret of the prompt")
        return original(self, *arguments)

    monkeypatch.setattr(owner, name, faulty)
    engine = LocalEngine(tiny, policy="fcfs")
    bad = engine.add([*PREFIX, POISON], grammar, max_tokens=40, logit_bias={POISON: -1.0})
    engine.step()
    answers = engine.finish(*add_healthy(engine))
    assert answers == alone
    assert [answer.cached_tokens for answer in answers] == [2 * BLOCK_SIZE] * 2
    assert list(engine.failures) == [bad]
    assert engine.failures[bad].code == "internal"
    assert engine.failures[bad].message == "The executor failed on this request, with a IndexError."
    assert engine.finish(*add_healthy(engine)) == alone  # One of them takes the row that failed.


class SlowDigits:
    """A clock on which each mask of the grammar for digits takes the next of the given times, and all else none."""

    def __init__(self, monkeypatch, seconds):
        self.now = 0.0
        times = iter(seconds)
        original = Constraint.fill

        def fill(constraint, *arguments):
            if constraint.grammar == DIGITS:
                self.now += next(times, 0.0)
            original(constraint, *arguments)

        monkeypatch.setattr(Constraint, "fill", fill)
        monkeypatch.setattr(masks, "thread_time", lambda: self.now)


def test_slow_masks_on_many_rows_hold_no_step_for_long(tiny, alone, monkeypatch):
    clock = SlowDigits(monkeypatch, [0.06] * 1000)
    engine = LocalEngine(tiny)
    slow = [engine.add([1], DIGITS, max_tokens=40) for _ in range(20)]
    healthy = add_healthy(engine)
    launch = engine.runner.launch
    held = []

    def timed_launch(step):
        began = clock.now
        launch(step)
        held.append(clock.now - began)

    engine.runner.launch = timed_launch
    assert engine.finish(*healthy) == alone
    assert max(held) <= masks.MAX_SLOW_SECONDS_IN_STEP + 0.06
    assert sorted(engine.failures) == slow
    assert all("takes too long" in failure.message for failure in engine.failures.values())


@pytest.mark.parametrize("seconds", [[0.009] * 1000, [0.2]], ids=["all a little slow", "one very slow"])
def test_masks_that_are_quick_enough_on_average_fail_nothing(tiny, monkeypatch, seconds):
    SlowDigits(monkeypatch, seconds)
    rows = 20 if len(seconds) > 1 else 1
    answers = LocalEngine(tiny).generate([[1]] * rows, grammar=DIGITS, max_tokens=40)
    assert {answer.reason for answer in answers} == {"stop"}
