import pytest

from tests.support.disk_engines import PATIENT


@pytest.fixture(autouse=True)
def reads_are_never_too_slow(monkeypatch):
    for name, seconds in PATIENT.items():
        monkeypatch.setattr(name, seconds)
