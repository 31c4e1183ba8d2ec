import os

import pytest

SOAKING = bool(os.environ.get("CHAIRLIFT_SOAK"))  # Under `bin/soak`.


@pytest.fixture
def size():
    """Chooses the short version, or under `bin/soak` the long one."""
    return lambda short, long: long if SOAKING else short
