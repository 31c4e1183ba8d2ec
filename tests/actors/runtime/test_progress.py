from chairlift.actors.runtime import progress
from tests.support.processes import eventually


def test_a_long_load_reports_its_stage_and_a_short_one_says_nothing(monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "write", lines.append)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    with progress.show_progress() as report:
        report("Loading")
    assert not lines

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.01)
    with progress.show_progress() as report:
        report("Loading")
        assert eventually(lambda: any("Loading (" in line for line in lines))
