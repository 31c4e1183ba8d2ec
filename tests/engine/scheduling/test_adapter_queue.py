"""Requests that wait for an adapter to get a slot, and to be read into it."""

import pytest

from tests.engine.scheduling.test_scheduler import Harness


def admissions(harness):
    return {fields["request"]: fields["step"] for event, fields in harness.log if event == "request_admitted"}


def run_steps(harness, count):
    for _ in range(count):
        harness.send()
        harness.receive()
        harness.load_adapter()


@pytest.mark.parametrize("policy", ["fair", "fcfs"])
def test_requests_that_wait_for_a_slot_hold_up_only_those_of_the_adapter_that_is_to_leave(policy):
    harness = Harness(rows=8, max_loras=2, policy=policy)
    harness.add(1, [0], most=30, ends=(), adapter="a")
    harness.add(2, [0], most=60, ends=(), adapter="b")
    run_steps(harness, 3)
    for request in range(100, 700):
        harness.add(request, [0], most=1, adapter="c")
    for request, adapter in ((1001, "a"), (1002, "b"), (1003, "")):
        harness.add(request, [0], most=1, adapter=adapter)
    run_steps(harness, 5)
    assert list(admissions(harness)) == [1, 2, 1002, 1003]
    assert [fields["blocked_by"] for event, fields in harness.log if event == "step"][-1] == "slots"
    harness.finish()
    assert list(admissions(harness))[4:12] == list(range(100, 108))
    assert len(harness.endings) == 605


def test_a_steady_stream_of_requests_for_the_adapters_in_the_slots_starves_no_other():
    harness = Harness(rows=32, budget=64, max_loras=2)
    for request in range(1, 60):
        harness.add(request, [0], most=10, ends=(), adapter="c" if request == 5 else "ab"[request % 2])
        run_steps(harness, 1)
    assert admissions(harness)[5] <= 5 + 10 + 1  # One step runs while its adapter is read.
    harness.finish()
    assert len(harness.endings) == 59


def test_streams_and_new_requests_go_on_while_an_adapter_is_read():
    harness = Harness()
    harness.add(1, [0], most=30, ends=())
    harness.add(2, [0], most=1, adapter="a")
    harness.add(3, [0], most=1)
    for _ in range(10):
        harness.send()
        harness.receive()
    assert (len(harness.outputs[1]), list(admissions(harness))) == (10, [1, 3])
    harness.finish()
    assert harness.endings == {1: 1, 2: 1, 3: 1}
