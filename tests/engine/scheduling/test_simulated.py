"""Worked examples, policies and latency targets: the real scheduler under a simulated clock."""

import random

import pytest

from chairlift.engine.benchmark.planning import Deployment
from chairlift.engine.benchmark.traffic import Arrival
from chairlift.engine.scheduling.costs import Costs, Work

CPU_LIKE = Costs(step=0.006, token=0.0002, token_past_3=0.001, row=0.0003, context=1e-6, pair=4e-7).seconds


class Outcome:
    def __init__(self, arrivals, policy="fair", slots=64, budget=512, cost=CPU_LIKE, target_ms=None, run_ahead=True):
        self.events = []
        deployment = Deployment(
            policy=policy,
            max_num_seqs=slots,
            max_num_batched_tokens=budget,
            kv_cache_tokens=None,
            replicas=1,
            target_gap_ms=target_ms,
            run_ahead=run_ahead,
            cost=cost,
        )
        self.summary = deployment.simulate(arrivals, self.events.append)
        self.steps = [event for event in self.events if event.event == "step"]

    def of(self, name, request):
        return next(event for event in self.events if (event.event, event.request) == (name, request))

    def first_token(self, request):
        return self.of("request_first_token", request).ts - self.of("request_received", request).ts


def outputs(*lengths):
    return [Arrival(0, 1, length) for length in lengths]


def worked(arrivals, policy, slots, **more):
    return Outcome(arrivals, policy, slots, run_ahead=False, **{"cost": lambda work: 0.01} | more)


@pytest.mark.parametrize(("lengths", "expected"), [
    ((10, 20, 30, 100), (100, 400, 160, 0.6)), ((15, 60), (60, 120, 75, 0.375)),
])  # fmt: skip
def test_a_static_batch_wastes_the_slots_of_its_short_requests(lengths, expected):
    summary = worked(outputs(*lengths), "static", len(lengths)).summary
    assert (
        tuple(summary[name] for name in ("steps", "slot_steps", "useful_slot_steps", "wasted_slot_share")) == expected
    )


@pytest.mark.parametrize(("policy", "step"), [("fair", 11), ("fcfs", 11), ("static", 101)])
def test_a_fifth_request_takes_the_first_free_slot_unless_batches_are_static(policy, step):
    outcome = worked(outputs(10, 20, 30, 100, 5), policy, 4)
    assert outcome.of("request_admitted", 5).step == step
    assert policy == "static" or outcome.of("request_admitted", 5).row == outcome.of("request_admitted", 1).row


def test_equal_outputs_take_as_many_steps_either_way():
    assert [worked(outputs(*[50] * 8), policy, 8).summary["steps"] for policy in ("static", "fair")] == [50, 50]


def test_prompt_chunks_share_steps_with_decodes_that_miss_none():
    zero = 0.025  # A, B and C first take one hybrid step, so that they are decoding at the example's t=0.
    a, b, c = outputs(50, 1 + 5, 50)
    arrivals = [a, b, c, Arrival(zero + 0.025, 10, 50), Arrival(zero + 0.088, 4, 50)]
    outcome = worked(arrivals, "fair", 8, budget=8, cost=lambda work: 0.025 if work.pairs else 0.010)
    steps = outcome.steps[1:9]
    assert [round(1e3 * (step.ended - zero)) for step in steps] == [10, 20, 30, 55, 80, 90, 115, 125]
    assert [number for number, step in enumerate(steps, 1) if step.chunks] == [4, 5, 7]
    assert outcome.of("request_ended", 2).ts == steps[4].ended
    assert [sum(step.decodes for step in steps[:count]) for count in (5, 6, 7, 8)] == [15, 18, 21, 25]


STALL = [Arrival(0, 16, 400)] * 4 + [Arrival(1, 2048, 1)]


@pytest.mark.parametrize(("target_ms", "limit_ms"), [(None, 100), (40, 40)])
def test_steps_that_carry_streams_stay_inside_the_target_and_use_most_of_it(target_ms, limit_ms):
    assert 0.8 * limit_ms < Outcome(STALL, target_ms=target_ms).summary["gap_ms"]["max"] <= limit_ms


def test_with_no_stream_running_a_prompt_takes_the_whole_budget():
    assert [step.tokens for step in Outcome([Arrival(0, 2048, 1)]).steps] == [512] * 4


def test_an_explicit_target_limits_the_batch_and_an_impossible_one_still_makes_progress():
    crowd = [Arrival(0, 16, 20)] + [Arrival(1 + index / 100, 16, 100) for index in range(60)]
    assert Outcome(crowd, target_ms=40).summary["gap_ms"]["p99"] <= 44 < Outcome(crowd).summary["gap_ms"]["p50"]
    assert Outcome(STALL, target_ms=0.001).summary["outcomes"] == {"length": 5}


def test_a_request_that_arrives_during_a_long_step_joins_the_next_and_the_device_never_waits():
    outcome = Outcome([Arrival(0, 4096, 1), Arrival(2.6, 8, 1)])
    during = next(step for step in outcome.steps if step.ended > 2.6)
    assert outcome.of("request_admitted", 2).step == during.step + 1
    assert all(step.idle_seconds == 0 for step in outcome.steps)


def test_an_idle_engine_lets_a_burst_share_its_first_step_and_delays_a_lone_request_little():
    warm_up = Arrival(0, 200, 4)
    burst = Outcome([warm_up, *(Arrival(5 + index / 1000, 150, 4) for index in range(3))])
    assert len({burst.of("request_admitted", request).step for request in (2, 3, 4)}) == 1
    alone = Outcome([warm_up, Arrival(5, 150, 4)])
    assert alone.first_token(2) < 1.04 * CPU_LIKE(Work().with_chunk(0, 150))


def test_a_short_prompt_passes_a_long_one_unless_the_policy_is_arrival_order():
    arrivals = [Arrival(0, 16, 900), Arrival(1, 4000, 1), Arrival(2, 16, 1)]
    assert Outcome(arrivals).first_token(3) < 0.3 < 5 < Outcome(arrivals, "fcfs").first_token(3)


def test_a_flood_from_one_tenant_does_not_shut_out_another():
    arrivals = [Arrival(0, 50, 20, tenant=1)] * 300 + [Arrival(10, 100, 20, tenant=2)]
    assert Outcome(arrivals, slots=4).first_token(301) < 2 < 20 < Outcome(arrivals, "fcfs", 4).first_token(301)


@pytest.mark.parametrize("tenant", [0, 1])
def test_a_lower_priority_number_goes_first(tenant):
    arrivals = [Arrival(0, 20, 20)] * 20 + [Arrival(0.2, 20, 20, tenant, priority=-1)]
    assert Outcome(arrivals, slots=1).first_token(21) < 0.3


@pytest.mark.parametrize("tenants", [1, 1000])
def test_a_long_prompt_of_low_priority_is_not_starved_by_endless_short_ones(tenants):
    def wait(seconds):
        short = [Arrival(index / 10, 20, 20, index % tenants) for index in range(10 * seconds)]
        return Outcome([*short[:20], Arrival(2, 500, 1, priority=1), *short[20:]], slots=1).first_token(21)

    assert wait(100) == wait(200)


def test_costs_are_recovered_from_noisy_steps():
    dice = random.Random(0)
    works = [
        Work(rows, rows, rows * dice.randint(20, 900)).with_chunk(dice.randint(0, 2000), dice.choice([0, 20, 300]))
        for rows in dice.choices(range(1, 64), k=200)
    ]
    fitted = Costs.fit((work, CPU_LIKE(work) * dice.gauss(1, 0.03)) for work in works)
    assert min(fitted) >= 0
    assert [fitted.seconds(work) for work in works] == pytest.approx(list(map(CPU_LIKE, works)), rel=0.05)
