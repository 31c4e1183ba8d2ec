import pytest

from chairlift.engine.messages import GenerateTask
from chairlift.engine.requests.ledger import Entry
from chairlift.engine.requests.recovery import Recovery


def engine(count):
    entries = {number: Entry(None, number, "", GenerateTask(number, b"", b"", 0), 1, 0) for number in range(count)}
    recovery = Recovery(entries)
    recovery.resume()
    assert all(recovery.admit(entry) for entry in entries.values())
    return entries, recovery


@pytest.mark.parametrize("poison", [0, 3, 9])
def test_only_the_request_that_crashes_alone_is_blamed(poison):
    entries, recovery = engine(10)
    crashes = 1
    while not (culprit := recovery.crash()):
        recovery.resume()
        while entries[poison] not in (released := recovery.release()):
            for entry in released:
                entry.generated += 1
        crashes += 1
    assert (culprit, crashes <= 6) == (entries[poison], True)


def test_progress_clears_a_request_however_often_it_is_interrupted():
    entries, recovery = engine(1)
    for crash in range(20):
        assert recovery.crash() is None
        recovery.resume()
        assert recovery.release() == [entries[0]]
        entries[0].generated += crash % 2


def test_what_arrives_during_a_restart_goes_after_what_was_running():
    entries, recovery = engine(2)
    recovery.crash()
    entries[2] = Entry(None, 2, "", GenerateTask(2, b"", b"", 0), 1, 0)
    assert (recovery.admit(entries[2]), recovery.release()) == (False, [])
    recovery.resume()
    assert recovery.release() == list(entries.values())
