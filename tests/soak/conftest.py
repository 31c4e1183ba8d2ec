import os

import pytest


@pytest.fixture
def size():
    """Chooses the short version, or under `bin/soak` the long one."""
    return lambda short, long: long if os.environ.get("CHAIRLIFT_SOAK") else short
