from chairlift.actors.runtime.shared_numbers import BusyEngines, thread_limit


def test_busy_engines_divide_the_cores_and_each_keeps_a_thread(tmp_path):
    busy = BusyEngines(tmp_path)
    limit = thread_limit(busy.descriptor, cores=8)
    for count, threads in [(0, 8), (1, 8), (2, 4), (3, 2), (9, 1), (1, 8)]:
        busy.set(count)
        assert limit() == threads
