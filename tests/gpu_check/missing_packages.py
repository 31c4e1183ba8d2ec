"""Names the packages that gpu-check needs and this Python lacks, and fails if there are any. It imports none."""

import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

FOR_TESTS = ["hypothesis", "pytest", "pytest-xdist", "transformers"]
NOT_USED = ["aiohttp", "matplotlib"]


def is_installed(name):
    try:
        importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).resolve().parents[2] / "pyproject.toml").read_text())["project"]
    needed = [re.match(r"[\w.-]+", requirement)[0] for requirement in project["dependencies"]] + FOR_TESTS
    missing = [name for name in needed if name not in NOT_USED and not is_installed(name)]
    if missing:
        sys.exit(f"{sys.executable} lacks these packages: {' '.join(missing)}")
