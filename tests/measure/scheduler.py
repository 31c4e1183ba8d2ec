"""Times scheduling and committing one step of 256 sequences, with and without a queue and a log."""

import statistics
import time

from chairlift.actors.runtime.logfile import LogFile
from chairlift.engine.encoded import Encoded, PackedRequest
from chairlift.engine.messages import Capacity
from chairlift.engine.protocol import Options
from chairlift.engine.scheduling.fake_executor import FakeExecutor
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings


def microseconds(waiting, log):
    scheduler = Scheduler(Capacity("none", 1 << 15, 32, 8192, 256, 4096, True), Settings("-"), log)
    executor, times = FakeExecutor(7), []
    for request in range(256 + waiting):
        encoded = Encoded(request, request % 50, [request] * (16 + request % 32), Options(max_tokens=3000))
        scheduler.add(PackedRequest.pack(encoded), 0)
    for now in range(2000):
        start = time.perf_counter()
        step = scheduler.schedule(now)
        paused = time.perf_counter()
        result = executor.run(step, 0.005 + 1e-5 * len(step.decodes), 0, now)
        resumed = time.perf_counter()
        scheduler.commit(result, now)
        times.append(paused - start + time.perf_counter() - resumed)
    return 1e6 * statistics.mean(times[10:])


if __name__ == "__main__":
    logs = {"logged": LogFile("/dev/null", "", "scheduler").log, "not logged": lambda *_, **__: None}
    for waiting in (0, 10_000):
        for name, log in logs.items():
            print(
                f"{waiting} waiting, {name}: {statistics.median(microseconds(waiting, log) for _ in range(3)):.0f} µs"
            )
