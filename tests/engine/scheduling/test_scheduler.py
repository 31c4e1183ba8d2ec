"""The scheduler against an executor that checks every step that it is sent."""

import random
from collections import Counter, defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from chairlift import RequestError
from chairlift.engine.encoded import Encoded, OutputRules, PackedRequest
from chairlift.engine.messages import CacheGroup, Capacity, StepResult
from chairlift.engine.protocol import Options
from chairlift.engine.runner.cache_sizing import size_caches
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings

B = 4
END = 2
WINDOW, STATE = CacheGroup("window", 6), CacheGroup("state")


def next_token(history):
    """Mostly 0 or 1, so that sequences share prefixes, and decided by the whole history."""
    value = hash(tuple(history)) % 23
    return END if value == 0 else value % 2


def expected_output(prompt, most):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + most and END not in tokens:
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class CheckingExecutor:
    """A slot holds the whole history that it was computed from, so a block that was lost or given twice shows."""

    def __init__(self, groups, step_seconds):
        self.step_seconds = step_seconds
        self.groups, self.states_written = dict(enumerate(groups, 1)), set()
        self.slots, self.tables, self.tokens, self.computed = {}, defaultdict(dict), {}, {}
        self.computed_tokens = 0
        self.adapters = {}  # By row.
        self.adapter_slots = {}  # A slot holds None while an adapter is being read into it.

    def run(self, step):
        for row, group, index, block in step.blocks:
            self.tables[row, group][index] = block
        for admission in step.new_requests:
            self.tokens[admission.row] = list(admission.tokens)
            self.computed[admission.row] = admission.computed
            self.adapters[admission.row] = admission.adapter
        entries = [(row, 1) for row in step.decodes] + step.chunks
        assert len({row for row, _ in entries}) == len(entries)
        for adapter in filter(None, (self.adapters[row] for row, _ in entries)):
            assert self.adapter_slots[adapter.slot] == adapter.adapter_path
        self.states_written = set()
        sampled = [self._advance(row, count) for row, count in entries]
        for row, tokens in zip(step.decodes, sampled, strict=False):
            self._check_drafts(row, tokens, step.draft_budget.get(row, 0))
        return StepResult(step.number, sampled, self.step_seconds, 0.0, 0.0)

    def _check_drafts(self, row, tokens, grant):
        """Some drafts are right. The others leave rubbish in their slots, but not in a recurrent state."""
        has_state = any(map(self._is_state, self.groups))
        right = hash(tuple(self.tokens[row])) % (grant + 1)
        end = self.computed[row] + grant
        while len(tokens) <= right and tokens[-1] != END and not (has_state and self.computed[row] % B == 0):
            self.states_written = set()
            tokens += self._advance(row, 1)
        for position in range(self.computed[row], end):
            for group in (0, *self.groups):
                if not self._is_state(group):
                    self.slots[self._slot(row, position, group)] = "rejected"

    def _advance(self, row, count):
        start, tokens = self.computed[row], self.tokens[row]
        history = self.slots[self._slot(row, start - 1)] if start else ()
        assert [self.slots[self._slot(row, position)] for position in range(start)] == [
            history[: position + 1] for position in range(start)
        ]
        for group, spec in self.groups.items():
            for position in range(max(0, start + 1 - (spec.window or 2)), start):
                assert self.slots[self._slot(row, position, group)] == history[: position + 1]
                assert self._slot(row, position, group) not in self.states_written
        for position in range(start, start + count):
            history = (*history, tokens[position])
            for group in (0, *self.groups):
                if not self._is_state(group) or position == start + count - 1:
                    self.slots[self._slot(row, position, group)] = history
        self.states_written |= {self._slot(row, start + count - 1, g) for g in self.groups if self._is_state(g)}
        self.computed[row] += count
        self.computed_tokens += count
        if self.computed[row] < len(tokens):
            return []
        tokens.append(next_token(history))
        return tokens[-1:]

    def _is_state(self, group):
        return group and self.groups[group].kind == "state"

    def _slot(self, row, position, group=0):
        return group, self.tables[row, group][position // B], 0 if self._is_state(group) else position % B


class Harness:
    def __init__(
        self, blocks=64, rows=4, budget=16, drafts=False, groups=(), spare_blocks=0, step_seconds=0.01, **chosen
    ):
        capacity = Capacity("none", 0, B, 10_000, rows, budget, drafts)
        costs = [1] * (1 + len(groups))
        self.log, self.capacity = [], size_caches(capacity, [CacheGroup("full"), *groups], costs, 0, blocks * B)
        self.capacity.groups = [  # From the least that a group is ever given.
            replace(group, blocks=group.quota(10_000, B) + group.headroom(capacity) + spare_blocks) for group in groups
        ]
        chosen = Settings("-", **chosen)
        self.scheduler = Scheduler(self.capacity, chosen, lambda event, **f: self.log.append((event, f)))
        self.executor, self.results = CheckingExecutor(groups, step_seconds), deque()
        self.outputs, self.endings, self.now = defaultdict(list), Counter(), 0.0
        self.adapter_loads = deque()

    def add(self, request, prompt, most, tenant=0, ends=(END,), first_turn_tokens=0, key="", adapter="", **options):
        encoded = Encoded(
            request, tenant, list(prompt), Options(max_tokens=most, **options), OutputRules(list(ends)), key=key
        )
        packed = PackedRequest.pack(encoded, first_turn_tokens)
        self.scheduler.add(replace(packed, adapter_path=adapter, adapter_hash=adapter), self.now)

    def abort(self, request):
        self.endings[request] += self.scheduler.finish(request, "abort")

    def send(self):
        self.now += 1
        if step := self.scheduler.schedule(self.now):
            assert len(step.decodes) + sum(count for _, count in step.chunks) <= self.capacity.max_num_batched_tokens
            self.results.append(self.executor.run(step))
        for load in self.scheduler.adapter_slots.take_messages():
            self.executor.adapter_slots[load.slot] = None
            self.adapter_loads.append(load)
        return step

    def load_adapter(self):
        if self.adapter_loads:
            load = self.adapter_loads.popleft()
            self.executor.adapter_slots[load.slot] = load.adapter_path
            self.scheduler.adapter_slots.finish_loading(load.adapter_path, succeeded=True)

    def receive(self):
        if self.results:
            generated = self.scheduler.commit(self.results.popleft(), self.now)
            for request, tokens in zip(generated.requests, generated.tokens, strict=True):
                assert not self.endings[request]
                self.outputs[request] += tokens
            self.endings.update(generated.finished.keys())

    def finish(self):
        for _ in range(20_000):
            self.send()
            self.send()
            if not self.results and not self.adapter_loads:
                break
            self.load_adapter()
            self.receive()
        assert not self.results
        assert self.scheduler.cache.available == self.capacity.blocks
        assert not any(cache.pool.held for cache in self.scheduler.cache.bounded)

    def count(self, name):
        return sum(event == name for event, _ in self.log)


@settings(max_examples=1000)
@given(
    seed=st.integers(0, 2**32), blocks=st.integers(1, 16), rows=st.integers(1, 6), spare_budget=st.integers(0, 20),
    policy=st.sampled_from(["fair", "fcfs", "static"]), prefix_cache=st.booleans(),
    target_gap_ms=st.sampled_from([None, 1.0, 30.0]), drafts=st.booleans(), spare_blocks=st.integers(0, 30),
    groups=st.sampled_from([(), (WINDOW,), (STATE,), (WINDOW, STATE)]), step_seconds=st.sampled_from([0.01, 0.03]),
    adapters=st.sampled_from([[""], ["", "a", "b", "c"]]), max_loras=st.integers(1, 2),
)  # fmt: skip
def test_under_random_arrivals_and_aborts_no_block_is_lost_and_each_request_ends_once(
    seed, blocks, rows, spare_budget, adapters, **chosen
):
    dice, harness = random.Random(seed), Harness(blocks, rows, rows + spare_budget, **chosen)
    expected, aborted = {}, set()
    for request in range(1, 150):
        action = dice.choices(["add", "abort", "send", "receive", "load_adapter"], [2, 1, 5, 4, 1])[0]
        if action == "add":
            prompt, most = dice.choices([0, 1], [6, 1], k=dice.randint(1, 4 * B)), dice.randint(1, 5 * B)
            if len(prompt) > blocks * B:
                with pytest.raises(RequestError):
                    harness.add(request, prompt, most)
            else:
                harness.add(request, prompt, most, tenant=dice.randrange(3), adapter=dice.choice(adapters))
                expected[request] = expected_output(prompt, min(most, blocks * B + 1 - len(prompt)))
        elif action == "abort" and expected:
            aborted.add(victim := dice.choice(list(expected)))
            harness.abort(victim)
        elif action != "abort":
            getattr(harness, action)()
    harness.finish()

    assert harness.endings == dict.fromkeys(expected, 1)
    assert harness.count("request_finished") == len(expected)
    for request, tokens in expected.items():
        assert harness.outputs[request] == (tokens[: len(harness.outputs[request])] if request in aborted else tokens)


def test_the_next_step_is_sent_before_the_last_result_and_a_finished_row_is_reused_at_once():
    harness = Harness(rows=1)
    harness.add(1, [0], most=2, ends=())
    harness.add(2, [1], most=1, ends=())
    first, second, third = harness.send(), harness.send(), harness.send()
    assert (first.chunks, second.decodes, third) == ([(0, 1)], [0], None)
    harness.receive()
    assert [admission.tokens for admission in harness.send().new_requests] == [[1]]


@pytest.mark.parametrize("moves", range(12))
def test_an_abort_in_any_state_ends_the_request_once(moves):
    harness = Harness(budget=4)
    harness.add(1, [0] * 9, most=2, ends=())
    for move in ([harness.send, harness.receive] * 6)[:moves]:
        move()
    harness.abort(1)
    harness.abort(1)
    harness.finish()
    assert (harness.endings, harness.count("request_finished")) == ({1: 1}, 1)


def test_two_prompts_of_three_fifths_of_the_pool_finish_without_recomputation():
    harness = Harness(blocks=20)
    harness.add(1, [0] * 48, most=8, ends=())
    harness.add(2, [1] * 48, most=8, ends=())
    harness.finish()
    assert harness.executor.computed_tokens == 2 * (48 + 7)


def test_requests_that_arrive_together_compute_their_prefix_once():
    harness = Harness(rows=8, budget=10)
    for request in range(1, 7):
        harness.add(request, [0] * 40 + [request], most=1)
    harness.finish()
    assert harness.executor.computed_tokens == 40 + 6


@pytest.mark.parametrize(("group", "times"), [(WINDOW, 1), (STATE, 2)])
def test_a_shared_prefix_is_also_found_under_a_window_or_a_recurrent_state(group, times):
    """Where the prompts part is only known from the second, which leaves a snapshot there."""
    harness = Harness(blocks=200, rows=8, budget=11, groups=[group], spare_blocks=60)
    for request in range(1, 7):
        harness.add(request, [0] * 40 + [request] * 9, most=1)
    harness.finish()
    assert harness.executor.computed_tokens == times * 40 + 6 * 9


def test_the_least_recently_used_prefix_is_evicted_first():
    harness = Harness(blocks=5)
    for request, first in enumerate([3, 4, 3, 5, 3, 4], 1):
        harness.add(request, [first] * (2 * B + 1), most=1)
        harness.finish()
    hits = [fields["cached_tokens"] for event, fields in harness.log if event == "request_admitted"]
    assert hits == [0, 0, 2 * B, 0, 2 * B, 0]


@pytest.mark.parametrize("together", [False, True])
def test_a_recurrent_model_finds_a_shared_system_prompt_from_the_second_chat(together):
    harness = Harness(blocks=200, rows=8, budget=11, groups=[STATE], spare_blocks=60)
    for request in range(1, 4):
        harness.add(request, [0] * 42 + [request] * 19, most=1, first_turn_tokens=41)
        if not together:
            harness.finish()
    harness.finish()
    assert [fields["cached_tokens"] for event, fields in harness.log if event == "request_admitted"] == [0, 40, 40]


def test_a_tenant_that_fills_the_cache_is_preempted_before_a_newer_stream_of_another():
    harness = Harness(blocks=24, rows=6)
    for request in range(1, 6):
        harness.add(request, [request], most=30, tenant=1, ends=())
    harness.add(6, [6], most=20, tenant=2, ends=())
    harness.finish()
    preempted = {fields["request"] for event, fields in harness.log if event == "request_preempted"}
    assert 5 in preempted
    assert 6 not in preempted
