"""Replays a program (`program.py`) on a team of threads, without returning to Python.

One operation at a time is open, which means that threads may claim its tasks. The thread that completes the open
operation opens the next. If the next has only one task, that thread just runs the task, and no other thread takes part.

Tasks are numbered in order over the team's whole life, and task n belongs to queue n % queues. A thread claims tasks
from its home queue, which it shares with a few others, and then steals from the other queues. So however large the
team is, few threads compete for any counter, and the cache line that waiting threads read changes once per operation.

A thread claims a task only when it can start the task at once. So a thread that is asleep, preempted or slow delays
nothing but the task that it is running, and a replay ends without waiting for threads that have not woken yet.
"""

import threading
from collections.abc import Callable

import torch

from chairlift.kernels.cpu.codegen.cache import CacheFolder
from chairlift.kernels.cpu.codegen.compiler import CompiledFunction, inlined, subroutine
from chairlift.kernels.cpu.codegen.intrinsics import as_floats, as_longs
from chairlift.kernels.cpu.codegen.signature import Floats, Longs
from chairlift.kernels.cpu.codegen.threads import (
    atomic_add,
    atomic_read,
    atomic_write,
    compare_and_swap,
    init_semaphore,
    pause,
    post_semaphore,
    sleep_microseconds,
    wait_for_semaphore,
    yield_cpu,
)
from chairlift.kernels.cpu.program import OPERATION_BYTES, Program, count_tasks, run_task
from chairlift.kernels.devices import lazy_zeros
from chairlift.kernels.weight_format import ceil_div

THREADS_FOR_EACH_QUEUE = 4
WAKE_FAN_OUT = 4  # Each thread wakes this many others, so that no thread has to wake the whole team.

# A waiting thread first spins, then yields its core to any other thread that wants it, and at last takes naps.
# The spins take about 10 microseconds in all, and the yields about 100 if the core has nothing else to run.
SPINS = 500
YIELDS = 300
NAP_MICROSECONDS = 50

# The threads share an array of int64, `team`. It is cut into lines, so that a write to one line does not slow down
# the readers of another. A line is 128 bytes, because x86 processors fetch cache lines in pairs.
LINE = 16
# The first line changes when an operation opens or a replay ends. Waiting threads read it.
END_TASK = 0  # The open operation has the tasks [FIRST_TASK, END_TASK).
FIRST_TASK = 1
OPERATION = 2  # The address of the open operation's row in the program's table.
REPLAYS_DONE = 3
# The second line changes only between replays.
QUEUES = LINE
ACTIVE_THREADS = LINE + 1  # Threads [0, ACTIVE_THREADS) take part in the current replay. Zero between replays.
TABLE_END = LINE + 2  # The address just past the program's last operation.
SCRATCH = LINE + 3  # The address of thread 0's scratch memory.
SCRATCH_STRIDE = LINE + 4  # In floats.
# The third line counts the queues in which the open operation still has unfinished tasks.
QUEUES_LEFT = 2 * LINE
# Each queue then has a line, with these entries. After the queues, each thread has a line that holds its semaphore.
FIRST_QUEUE = 3 * LINE
NEXT_TASK = 0  # The number of the queue's first unclaimed task.
COMPLETED = 1  # Grows like NEXT_TASK, but when tasks complete. It equals NEXT_TASK once all claimed tasks are complete.


@inlined
def queue_at(team: Longs, index: int) -> Longs:
    return team + (FIRST_QUEUE + index * LINE)


@inlined
def semaphore_of(team: Longs, thread: int) -> Longs:
    return team + (FIRST_QUEUE + (team[QUEUES] + thread) * LINE)


@inlined
def scratch_of(team: Longs, thread: int) -> Floats:
    return as_floats(team[SCRATCH]) + thread * team[SCRATCH_STRIDE]


@subroutine
def open_next_operation(team: Longs, address: int, thread: int) -> None:
    """Open the first operation from `address` on that has several tasks, or else end the replay.

    The calling thread runs the operations of one task that lie before it.
    """
    for operation in range(address, team[TABLE_END], OPERATION_BYTES):
        tasks = count_tasks(as_longs(operation))
        if tasks == 1:
            run_task(as_longs(operation), 0, 1, scratch_of(team, thread))
        elif tasks > 1:
            if team[QUEUES] > 1:
                team[QUEUES_LEFT] = min(tasks, team[QUEUES])
            team[OPERATION] = operation
            team[FIRST_TASK] = team[END_TASK]
            atomic_write(team + END_TASK, team[END_TASK] + tasks)
            return
    atomic_write(team + ACTIVE_THREADS, 0)
    atomic_write(team + REPLAYS_DONE, team[REPLAYS_DONE] + 1)


@subroutine
def drain_queue(team: Longs, queue: Longs, end_task: int, thread: int) -> bool:
    """Run the queue's unclaimed tasks below `end_task`. Returns whether this call completed the open operation.

    `end_task` may be out of date. All tasks below it are then claimed already, so the thread touches no program.
    """
    queues = team[QUEUES]
    completed = 0
    task = atomic_read(queue + NEXT_TASK)
    while task < end_task:
        if compare_and_swap(queue + NEXT_TASK, task, task + queues):
            first_task = team[FIRST_TASK]
            run_task(as_longs(team[OPERATION]), task - first_task, end_task - first_task, scratch_of(team, thread))
            completed += 1
        task = atomic_read(queue + NEXT_TASK)
    if completed == 0 or atomic_add(queue + COMPLETED, completed * queues) < end_task:
        return False
    was_last_queue: bool = queues == 1 or atomic_add(team + QUEUES_LEFT, -1) == 0
    return was_last_queue


@inlined
def back_off(attempts: int) -> None:
    if attempts < SPINS:
        pause()
    elif attempts < SPINS + YIELDS:
        yield_cpu()
    else:
        sleep_microseconds(NAP_MICROSECONDS)


def take_part(team: Longs, replay: int, thread: int) -> None:
    """Run tasks until the replay has ended. `replay` is the value that REPLAYS_DONE has during the replay."""
    queues = team[QUEUES]
    drained_up_to = 0  # This thread has seen that all tasks below this number are claimed.
    attempts = 0
    while True:
        end_task = atomic_read(team + END_TASK)
        if atomic_read(team + REPLAYS_DONE) != replay:  # Read second, so that `end_task` is not of a later replay.
            return
        if end_task == drained_up_to:
            back_off(attempts)
            attempts += 1
            continue
        for offset in range(queues):
            if drain_queue(team, queue_at(team, (thread + offset) % queues), end_task, thread):
                open_next_operation(team, team[OPERATION] + OPERATION_BYTES, thread)
            if atomic_read(team + END_TASK) != end_task:
                break
        drained_up_to = end_task
        attempts = 0


take_part_subroutine = subroutine(take_part)


@subroutine
def wake_children(team: Longs, thread: int, active_threads: int) -> None:
    """The threads form a tree, with thread 0 at its root."""
    for child in range(thread * WAKE_FAN_OUT + 1, min(active_threads, (thread + 1) * WAKE_FAN_OUT + 1)):
        post_semaphore(semaphore_of(team, child))


def set_up(team: Longs, queues: int, threads: int) -> None:
    team[QUEUES] = queues
    for index in range(queues):
        queue_at(team, index)[NEXT_TASK] = queue_at(team, index)[COMPLETED] = index
    for thread in range(threads):
        init_semaphore(semaphore_of(team, thread))


def start_replay(team: Longs, table: int, operations: int, scratch: int, scratch_stride: int, limit: int) -> None:
    """Wake as many threads as the program can keep busy, but at most `limit` in all, and open the first operation."""
    team[TABLE_END] = table + operations * OPERATION_BYTES
    team[SCRATCH] = scratch
    team[SCRATCH_STRIDE] = scratch_stride
    most_tasks = 0
    for operation in range(table, team[TABLE_END], OPERATION_BYTES):
        most_tasks = max(most_tasks, count_tasks(as_longs(operation)))
    active_threads = min(most_tasks, limit)
    atomic_write(team + ACTIVE_THREADS, active_threads)
    wake_children(team, 0, active_threads)
    open_next_operation(team, table, 0)


def work_forever(team: Longs, thread: int) -> None:
    """A worker never returns to Python, because a large team would queue for the GIL at both ends of every replay."""
    while True:
        wait_for_semaphore(semaphore_of(team, thread))
        replay = atomic_read(team + REPLAYS_DONE)
        active_threads = atomic_read(team + ACTIVE_THREADS)
        if thread < active_threads:  # Otherwise the worker woke after the end of the replay that it was woken for.
            wake_children(team, thread, active_threads)
            take_part_subroutine(team, replay, thread)


class ThreadTeam:
    """The calling thread, which is thread 0, and its workers. Workers sleep between replays."""

    def __init__(self, threads: int, cache_folder: CacheFolder) -> None:
        self.threads = threads
        self.limit: Callable[[], int] = lambda: threads  # Gives the number of threads that the next replay may use.
        self._start_replay = CompiledFunction(start_replay, cache_folder)
        self._take_part = CompiledFunction(take_part, cache_folder)
        self._work_forever = CompiledFunction(work_forever, cache_folder)
        self._one_replay_at_a_time = threading.Lock()
        queues = ceil_div(threads, THREADS_FOR_EACH_QUEUE)
        self._team = lazy_zeros((FIRST_QUEUE + (queues + threads) * LINE,), torch.int64).numpy()
        self._next_tasks = self._team[FIRST_QUEUE + NEXT_TASK :: LINE][:queues]
        self._address: int = self._team.ctypes.data
        CompiledFunction(set_up, cache_folder).call(self._address, queues, threads)
        for thread in range(1, threads):
            threading.Thread(target=self._work, args=(thread,), daemon=True).start()

    def run(self, program: Program, meanwhile: Callable[[], None] | None = None) -> None:
        """The calling thread runs `meanwhile` after it has woken the workers, and then takes tasks too."""
        scratch = program.scratch
        limit = min(self.threads, self.limit())
        with self._one_replay_at_a_time:
            replay = self._team.item(REPLAYS_DONE)
            try:
                self._start_replay.call(
                    self._address, program.address, len(program.table), scratch.data_ptr(), scratch.stride(0), limit
                )
                if meanwhile:
                    meanwhile()
            finally:
                self._take_part.call(self._address, replay, 0)

    def progress(self) -> int:
        """A number that grows whenever a thread claims a task, or a replay ends."""
        return int(self._next_tasks.sum() + self._team[REPLAYS_DONE])

    def _work(self, thread: int) -> None:
        self._work_forever.call(self._address, thread)
