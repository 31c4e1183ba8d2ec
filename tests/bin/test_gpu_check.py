import argparse
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.gpu_check import correct
from tests.gpu_check.attention import AttentionStep, attention
from tests.gpu_check.card import Card
from tests.gpu_check.isolation import run_isolated
from tests.gpu_check.kernel_cases import heads_of
from tests.support.engines import ON_GPU
from tests.support.shapes import SHAPES

GPU_CHECK = Path(__file__).parents[2] / "bin/gpu-check"

FAULTY_CASES = """
import os, time
from tests.gpu_check.figures import Figure

def cases(options):
    yield "raises", lambda: 1 / 0
    yield "dies", lambda: os._exit(1)
    yield "hangs", lambda: time.sleep(3600)
    yield "works", lambda: [Figure("well", 1.0, "s")]
"""

SPOILING_TESTS = """
import os, pytest
pytestmark = pytest.mark.triton

def test_spoils_its_process():
    os.environ["SPOILED"] = "1"
    assert False

def test_is_innocent():
    assert "SPOILED" not in os.environ
"""


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="with a GPU, run bin/gpu-check itself")
@pytest.mark.parametrize(
    ("arguments", "case"),
    [
        (["correct", "-k", "extreme_settings"], "tests"),
        (["kernels", "--sweep"], "toy decode 2x70"),
        (["engine"], "toy offline beside transformers"),
    ],
)
def test_each_part_runs_at_toy_sizes_and_saves_its_figures(arguments, case, tmp_path):
    command = [GPU_CHECK, *arguments, "--out", tmp_path / "figures.json"]
    environment = os.environ | {"CHAIRLIFT_PYTHON": sys.executable}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "figures.json").read_text())
    assert case in [figure["case"] for figure in report["figures"]]
    assert case in result.stdout
    assert report["card"].startswith("No GPU")


def test_missing_packages_are_named(tmp_path):
    venv.create(tmp_path)
    environment = os.environ | {"CHAIRLIFT_PYTHON": str(tmp_path / "bin/python"), "PYTHONPATH": ""}
    result = subprocess.run([GPU_CHECK], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert {"torch", "triton", "pytest"} <= set(result.stderr.split())
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_case_that_raises_dies_or_hangs_does_not_cost_the_others_their_run(tmp_path, monkeypatch):
    (tmp_path / "faulty_cases.py").write_text(FAULTY_CASES)
    monkeypatch.syspath_prepend(tmp_path)
    from faulty_cases import cases

    figures = run_isolated(cases, argparse.Namespace(filter="", time_limit=5))
    assert {figure.case: figure.error for figure in figures} == {
        "raises": "ZeroDivisionError('division by zero')",
        "dies": "its process died",
        "hangs": "it ran past the time limit",
        "works well": None,
    }


@pytest.mark.slow
def test_only_the_test_that_spoiled_its_process_is_blamed(tmp_path, monkeypatch):
    (tmp_path / "test_spoiling.py").write_text(SPOILING_TESTS)
    monkeypatch.setattr(correct, "ROOT", tmp_path)
    monkeypatch.setattr(correct, "FOLDERS", ["."])
    figures = correct.run_tests(argparse.Namespace(filter="test", time_limit=60))
    assert [figure.case for figure in figures if figure.error] == ["tests", "test_spoiling.py::test_spoils_its_process"]


@pytest.mark.slow
def test_a_timed_case_fails_if_its_kernel_skips_some_keys(monkeypatch):
    card = Card()
    kernels = card.kernels()
    attend = kernels.rotate_and_attend

    def attend_without_the_first_values(qkv, heads, rotation, batch, plan, cache, out):
        cache[batch.block_table[0, 0], :, 1] = 0
        attend(qkv, heads, rotation, batch, plan, cache, out)

    monkeypatch.setattr(kernels, "rotate_and_attend", attend_without_the_first_values)
    monkeypatch.setattr(card, "kernels", lambda float8_cache: kernels)
    with pytest.raises(AssertionError, match="differs from torch"):
        list(attention(card, heads_of(SHAPES["toy"]), AttentionStep(sequences=1, context=70, tokens=1)))
