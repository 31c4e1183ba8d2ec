import json
import subprocess
import sys

import pytest

from tests.support.engines import ON_GPU


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="with a GPU, run bin/gpu-check itself")
@pytest.mark.parametrize(("arguments", "case"), [
    (["correct", "-k", "extreme_settings"], "tests"),
    (["kernels", "--sweep"], "toy decode 2x70"),
    (["engine"], "toy offline beside transformers"),
])  # fmt: skip
def test_each_part_runs_at_toy_sizes_and_saves_its_figures(arguments, case, tmp_path):
    command = [sys.executable, "-m", "tests.gpu_check", *arguments, "--out", tmp_path / "figures.json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "figures.json").read_text())
    assert case in [figure["case"] for figure in report["figures"]]
    assert case in result.stdout
    assert report["card"].startswith("No GPU")
