"""`bin/gpu-check` as its user runs it, at toy sizes."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.engines import ON_GPU

ROOT = Path(__file__).parents[2]
REHEARSED = [  # One case of each kind.
    "smoke",
    "kernels products in int4",
    "sanitizer memcheck delta rule",
    "engine llama-3.2-1b with int4",
    "engine qwen3-0.6b with adapters",
    "engine llama-3.2-1b single in transformers",
    "cpu qwen3-0.6b on 1 of",
    "sweep products in int8",
]


def gpu_check(*arguments, python=sys.executable, **variables):
    environment = os.environ | {"CHAIRLIFT_PYTHON": str(python), **variables}
    command = [ROOT / "bin/gpu-check", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="with a GPU, run bin/gpu-check itself")
def test_a_run_that_met_its_deadline_goes_on_from_its_report(tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "new folder/second.json"
    chosen = ["--sweep", *(f"--filter={name}" for name in REHEARSED)]
    assert gpu_check(*chosen, "--deadline=1", "--out", first).returncode == 3
    assert {case["status"] for case in json.loads(first.read_text())["cases"].values()} == {"not run"}

    result = gpu_check(*chosen, "--resume", first, "--out", second)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Cases: {len(REHEARSED)} passed." in result.stdout
    report = json.loads(second.read_text())
    assert report["machine"]["card"].startswith("No GPU")
    assert next(iter(report["cases"])) == "smoke"
    assert report["cases"]["smoke"]["figures"]["qwen3-0.6b tokens equal to transformers'"]["value"] == 100
    assert report["cases"]["kernels products in int4"]["figures"]["20 rows"]["peers"]["torch.mm in 16 bits"] > 0


@pytest.mark.slow
def test_trials_at_real_sizes_suit_torchs_cuda_kernels_and_are_compiled_ahead(tmp_path):
    def rehearse(*arguments):
        command = [sys.executable, "-m", "tests.gpu_check.real_sizes", *arguments]
        environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)

    output = rehearse("kernels products in int4", "kernels products in fp8", "kernels experts in 16 bits")
    assert all(name in output for name in ("_weight_int4pack_mm", "_scaled_mm", "_grouped_mm"))
    assert "4 figures" in rehearse("--compile", "kernels rowwise")


def test_missing_packages_are_named(tmp_path):
    venv.create(tmp_path)
    result = gpu_check(python=tmp_path / "bin/python", PYTHONPATH="")
    assert result.returncode == 1
    assert {"torch", "triton", "pytest"} <= set(result.stderr.split())
    assert "Traceback" not in result.stderr
