"""The ledger, the quotas and the order of recovery, with the real scheduler and detokenizer behind them."""

import random

import pytest

from chairlift.engine.protocol import Delta, Failure, is_final
from chairlift.engine.requests.entry import Caller
from chairlift.engine.text.vocabulary import Vocabulary, load_tokenizer
from tests.support.pipeline import ACTORS, KILLS_AT_ADMISSION, POISONS, Pipeline, next_token

HEALTHY = Caller(b"healthy")
NOISY = Caller(b"noisy")


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return Vocabulary(load_tokenizer(tiny))


def expected_text(prompt, choice, max_tokens, stop=(), **_):
    tokens = list(prompt)
    for _ in range(max_tokens):
        tokens.append(next_token(tokens, choice))
    text = bytes(tokens[len(prompt) :]).decode()
    return text.partition(stop[0])[0] if stop else text


def text_of(events, choice=0):
    return "".join(event.text for event in events if type(event) is Delta and event.index == choice)


def random_request(dice):
    prompt = dice.choices([8, 9], [5, 1], k=dice.randint(1, 14))
    options = {"max_tokens": dice.randint(6, 20), "n": dice.choice([1, 1, 1, 3]), "priority": dice.randint(-1, 1)}
    if dice.random() < 0.3:
        options["stop"] = ["abc"]
    if dice.random() < 0.3:
        options["structured_outputs"] = {"regex": f"grammar {dice.randrange(8)}"}
    if dice.random() < 0.04:
        prompt[0] = dice.choice(POISONS)
        options.pop("stop", None)
    return prompt, options


@pytest.mark.parametrize("seed", range(60))
def test_through_crashes_and_poison_every_other_request_ends_once_with_its_whole_answer(vocabulary, seed):
    dice = random.Random(seed)
    pipeline = Pipeline(
        vocabulary,
        rows=dice.randint(1, 6),
        blocks=dice.randint(10, 40),
        max_requests=dice.choice([40, 1000]),
        policy=dice.choice(["fair", "fcfs", "static"]),
    )
    callers = [Caller(bytes([number]), key) for number, key in enumerate(["", "", "one", "two"])]
    requests = {}
    aborted = set()
    for _ in range(1200):
        action = dice.choices(["turn", "submit", "flood", "abort", "kill"], [300, 12, 0.3, 2, 1.5])[0]
        caller = dice.choice(callers)
        if action == "turn":
            pipeline.turn(dice.choice(["frontend", *ACTORS]))
        elif action == "kill":
            pipeline.kill(dice.choice(ACTORS))
            pipeline.run_until_longer(pipeline.log, more=8)
        elif action == "abort" and caller.entries:
            entry = dice.choice(list(caller.entries.values()))
            aborted.add((caller.address, entry.id))
            pipeline.dispatcher.abort(entry)
        elif action != "abort":
            for _ in range(40 if action == "flood" else 1):
                id = len(requests)
                prompt, options = requests[caller.address, id] = random_request(dice)
                pipeline.submit(caller, id, prompt, **options)
        held = pipeline.ledger.quotas.held
        assert held.requests == sum(entry.charge.amount.requests for entry in pipeline.ledger.entries.values())
        assert held.requests <= pipeline.ledger.quotas.limit.requests
    pipeline.finish()

    for name, (prompt, options) in requests.items():
        events = pipeline.events[name]
        assert [is_final(event) for event in events] == [False] * (len(events) - 1) + [True]
        failure = events[-1].code if type(events[-1]) is Failure else None
        if failure != "overloaded" and name not in aborted:
            assert failure == ("internal" if prompt[0] in POISONS else None)
        for choice in range(options["n"]):
            expected = expected_text(prompt, choice, **options)
            actual = text_of(events, choice)
            assert expected.startswith(actual) if failure or name in aborted else actual == expected
        if not failure:
            tokens = sum(len(event.token_ids) for event in events if type(event) is Delta)
            assert events[-1].usage.completion_tokens == tokens
    assert tuple(pipeline.ledger.quotas.held) == (0, 0, 0)
    assert (pipeline.ledger.by_choice, pipeline.grammars, pipeline.scheduler.cache.pool.held) == ({}, set(), 0)


def streaming(vocabulary, **settings):
    """A pipeline in which two healthy streams have begun."""
    pipeline = Pipeline(vocabulary, blocks=400, **settings)
    for id in range(2):
        pipeline.submit(HEALTHY, id, [8 + id] * 30, max_tokens=200)
    pipeline.run_until(lambda: all(text_of(pipeline.events[HEALTHY.address, id]) for id in range(2)))
    return pipeline


def assert_healthy_streams_finish(pipeline):
    pipeline.finish()
    for id in range(2):
        assert text_of(pipeline.events[HEALTHY.address, id]) == expected_text([8 + id] * 30, 0, 200)


@pytest.mark.parametrize(("queued", "crashes"), [(300, 1), (1000, 2)])
def test_live_streams_resume_first_and_queued_requests_keep_their_order(vocabulary, queued, crashes):
    pipeline = streaming(vocabulary, rows=2)
    for id in range(queued):
        pipeline.submit(NOISY, 3 * id + 1, [7], max_tokens=1, priority=-100 if id == queued - 1 else 0)
    pipeline.run_until(lambda: len(pipeline.logged("request_queued")) == queued + 2)
    for _ in range(crashes):
        pipeline.kill("executor")
        pipeline.round()
    pipeline.log.clear()
    assert_healthy_streams_finish(pipeline)
    admitted = [fields["request"] for fields in pipeline.logged("request_admitted")]
    assert admitted == [1, 2, queued + 2, *range(3, queued + 2)]


def test_three_requests_that_each_crash_the_executor_fail_and_streams_get_tokens_between_all_restarts(vocabulary):
    pipeline = streaming(vocabulary, rows=8)
    for id in range(3):
        pipeline.submit(NOISY, id, [KILLS_AT_ADMISSION, id], max_tokens=5)
    lengths = []
    while NOISY.entries:
        pipeline.run_until(lambda: len(pipeline.crashes) > len(lengths))
        lengths.append(len(text_of(pipeline.events[HEALTHY.address, 0])))
    assert lengths == sorted(set(lengths))
    assert len(pipeline.crashes) <= 9
    assert_healthy_streams_finish(pipeline)
    assert [pipeline.events[NOISY.address, id][-1].code for id in range(3)] == ["internal"] * 3


def test_progress_clears_a_request_however_often_it_is_interrupted(vocabulary):
    pipeline = Pipeline(vocabulary, blocks=400)
    pipeline.submit(HEALTHY, 0, [8], max_tokens=200)
    events = pipeline.events[HEALTHY.address, 0]
    for _ in range(10):
        pipeline.run_until_longer(events, more=2)
        pipeline.kill("executor")
        for name in ("executor", "frontend", "scheduler", "scheduler"):  # It is admitted, and gets no token this time.
            pipeline.turn(name)
        assert pipeline.queues["executor"]
        pipeline.kill("executor")
    pipeline.finish()
    assert text_of(events) == expected_text([8], 0, 200)


@pytest.mark.parametrize("actor", ["tokenizer", "detokenizer"])
def test_when_a_text_actor_dies_nothing_is_computed_again(vocabulary, actor):
    pipeline = streaming(vocabulary, prefix_cache=False)
    pipeline.turn("scheduler")
    pipeline.kill(actor)
    for _ in range(20):  # Steps go on while it is away.
        pipeline.turn("executor")
        pipeline.turn("scheduler")
    assert_healthy_streams_finish(pipeline)
    assert pipeline.computed_tokens == 2 * (30 + 199)


def test_a_flood_in_the_tokenizers_queue_does_not_hold_up_another_tenant(vocabulary):
    pipeline = Pipeline(vocabulary)
    for id in range(500):
        pipeline.submit(NOISY, 3 * id, [7], max_tokens=1)
    pipeline.submit(HEALTHY, 0, [8], max_tokens=1)
    pipeline.finish()
    assert [fields["request"] for fields in pipeline.logged("request_accepted")].index(501) <= 2


def test_only_a_batchs_worth_of_queued_grammars_is_loaded_and_each_before_its_step(vocabulary):
    pipeline = streaming(vocabulary)
    for id in range(600):
        pipeline.submit(NOISY, id, [7], max_tokens=2, structured_outputs={"regex": f"grammar {id}"})
    most_loaded = 0
    while NOISY.entries:
        pipeline.round()
        most_loaded = max(most_loaded, len(pipeline.grammars))
    assert 0 < most_loaded <= 2 * pipeline.capacity.max_num_seqs
    assert_healthy_streams_finish(pipeline)


@pytest.mark.parametrize(
    ("keys", "key_priorities", "goes_early"),
    [(("noisy", "healthy"), {}, True), (("noisy", "healthy"), {"noisy": -100}, False), (("", ""), {}, False)],
)
def test_priority_orders_a_keys_own_requests_and_only_the_operator_ranks_keys(
    vocabulary, keys, key_priorities, goes_early
):
    pipeline = Pipeline(vocabulary, rows=1, key_priorities=key_priorities)
    for id in range(300):
        pipeline.submit(NOISY, 3 * id + 1, [7], keys[0], max_tokens=3, priority=0 if id == 100 else -100)
    pipeline.run_until(lambda: len(pipeline.logged("request_queued")) == 300)
    pipeline.submit(HEALTHY, 1, [8], keys[1], max_tokens=1)
    pipeline.finish()
    admitted = [fields["request"] for fields in pipeline.logged("request_admitted")]
    assert (admitted.index(301) < 100) == goes_early
    assert admitted.index(101) > 290
