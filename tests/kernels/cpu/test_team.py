"""The team of threads runs every task once, and each operation after the one before, whatever the team's size."""

import functools
import random
import time

import pytest
import torch

from chairlift.kernels.cpu.codegen.intrinsics import as_longs
from chairlift.kernels.cpu.codegen.signature import Floats, Longs
from chairlift.kernels.cpu.codegen.threads import atomic_add, sleep_microseconds
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import Recorder, fixed_count

MAX_TASKS = 200
recorder_with = functools.cache(Recorder)


def note_turn(
    begin: int, end: int, part: int, scratch: Floats, clock: Longs, delay: int, turns: Longs, owners: Longs
) -> None:
    """Sleep for `delay` microseconds. Then add the count of ended tasks to this task's entry of `turns`.

    The task's entry of `owners` gets the number that its thread's scratch memory starts with.
    """
    if delay:
        sleep_microseconds(delay)
    owners[begin] = as_longs(scratch)[0]
    turns[begin] += atomic_add(clock, 1)


class Operations:
    """A recorded program whose numbers of tasks can be changed between replays."""

    def __init__(self, threads, delays):
        self.recorder = recorder_with(threads)
        self.counts = [fixed_count(0) for _ in delays]
        self.clock = torch.zeros(1, dtype=torch.int64)
        self.turns = torch.zeros(len(delays), MAX_TASKS, dtype=torch.int64)
        self.owners = torch.zeros_like(self.turns)
        self._replay = self.recorder.record(lambda: self._add(delays))
        scratch = self.recorder.temporary("scratch", threads, 2)
        scratch.view(torch.int32)[:, 0] = torch.arange(threads)

    def _add(self, delays):
        for count, delay, turns, owners in zip(self.counts, delays, self.turns, self.owners, strict=True):
            grid = Grid(count, task_size=1, scratch_floats=2)
            self.recorder.add(note_turn, grid, clock=self.clock, delay=delay, turns=turns, owners=owners)

    def replay(self, tasks, limit=1000, meanwhile=None):
        self.clock.zero_()
        self.turns.zero_()
        self.owners.zero_()
        for count, number in zip(self.counts, tasks, strict=True):
            count.fill_(number)
        self.recorder.team.limit = lambda: limit
        self._replay(meanwhile)

    def assert_ran_in_order(self, tasks):
        in_order = [turn for turns in self.turns.tolist() for turn in sorted(turns) if turn]
        assert in_order == list(range(1, sum(tasks) + 1))
        assert (self.turns > 0).sum(dim=1).tolist() == tasks


@pytest.mark.parametrize("threads", [1, 2, 7, 64])
def test_every_task_runs_once_and_after_all_tasks_of_earlier_operations(threads):
    draw = random.Random(threads)
    operations = Operations(threads, delays=[0, 0, 1, 0, 0, 0, 1, 0])  # A sleep lets other threads run on few cores.
    for _ in range(20):
        tasks = draw.choices([0, 1, 1, 2, 3, 15, 16, 17, 70], k=len(operations.counts))
        limit = draw.choice([threads, draw.randint(1, threads)])
        operations.replay(tasks, limit)
        operations.assert_ran_in_order(tasks)
        assert operations.owners.max() < limit


def test_every_thread_of_a_large_team_is_woken_for_each_replay():
    operations = Operations(64, delays=[10_000])
    for _ in range(2):
        seen = set()
        for _ in range(100):  # On a busy machine, a replay may end before a thread that was woken gets a core.
            operations.replay([MAX_TASKS])
            seen.update(operations.owners[0].tolist())
            if len(seen) == 64:
                break
        assert seen == set(range(64))


def test_operations_of_one_task_stay_on_one_thread():
    operations = Operations(7, delays=[100] * 5)
    for _ in range(10):
        operations.replay([20, 1, 1, 0, 1])
        assert len(set(operations.owners[[1, 2, 4], 0].tolist())) == 1


def test_threads_that_wait_for_a_long_task_sleep():
    operations = Operations(2, delays=[0, 300_000])
    before = time.process_time()
    operations.replay([2, 1])
    assert time.process_time() - before < 0.15  # Seconds of CPU time. A thread that spun would take 0.3.


def test_a_replay_is_completed_even_if_the_work_beside_it_raises():
    operations = Operations(2, delays=[0, 0])
    with pytest.raises(ZeroDivisionError):
        operations.replay([9, 9], limit=1, meanwhile=lambda: 1 / 0)
    operations.assert_ran_in_order([9, 9])


def test_progress_grows_with_every_replay():
    operations = Operations(7, delays=[0])
    for tasks in (1, 30):
        before = operations.recorder.team.progress()
        operations.replay([tasks])
        assert operations.recorder.team.progress() >= before + tasks
