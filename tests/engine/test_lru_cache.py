import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chairlift import RequestError
from chairlift.engine.lru_cache import ENTRY_OVERHEAD_BYTES, LruCache


def test_the_least_recently_used_values_leave_when_the_bytes_run_out():
    cache = LruCache(2 * (ENTRY_OVERHEAD_BYTES + 5000), size_of=len)
    computed = []
    for key in "abacab":
        assert cache.get(key, lambda key=key: computed.append(key) or key * 5000) == key * 5000
    assert computed == ["a", "b", "c", "b"]


def test_a_value_that_is_larger_than_the_cache_is_given_but_not_kept():
    cache = LruCache(10_000, size_of=len)
    assert cache.get("key", lambda: "a" * 20_000) == "a" * 20_000
    assert cache.get("key", lambda: "b") == "b"


def test_a_refusal_is_kept_and_a_fault_of_ours_is_not():
    def refuse():
        raise RequestError.invalid("tools", "no", "too_large")

    cache = LruCache(10_000, size_of=len)
    with pytest.raises(ZeroDivisionError):
        cache.get("key", lambda: 1 / 0)
    for compute in (refuse, lambda: "accepted"):
        with pytest.raises(RequestError, match=r"^tools: no$") as caught:
            cache.get("key", compute)
        assert (caught.value.code, caught.value.field) == ("too_large", "tools")


def test_threads_that_want_one_value_compute_it_once_and_do_not_hold_up_another():
    cache = LruCache(10_000, size_of=len)
    started = threading.Event()
    may_finish = threading.Event()
    computed = []

    def compute():
        computed.append("slow")
        started.set()
        assert may_finish.wait(60)
        return "slow"

    with ThreadPoolExecutor(4) as threads:
        results = [threads.submit(cache.get, "slow", compute) for _ in range(4)]
        assert started.wait(60)
        assert cache.get("quick", lambda: "quick") == "quick"
        may_finish.set()
    assert [result.result() for result in results] == ["slow"] * 4
    assert computed == ["slow"]
