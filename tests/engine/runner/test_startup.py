"""What the start chooses, and how it explains a failure."""

import errno
import os

import pytest
import torch

from chairlift.engine.errors import StartError
from chairlift.engine.runner import startup
from chairlift.engine.settings import Settings
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.gpu import kernel_set
from tests.support.engines import TRITON, LocalEngine


@pytest.mark.parametrize(
    ("device", "asked", "stored", "expected"),
    [
        ("cuda", "auto", "float32", torch.bfloat16),
        ("cuda", "auto", None, torch.bfloat16),
        ("cuda", "auto", "float16", torch.float16),
        ("cuda", "float32", "bfloat16", torch.float32),
        ("interpreter", "auto", None, torch.float32),
        ("cpu", "auto", "float32", None),
        ("cpu", "float32", "bfloat16", None),
        ("cpu", "float16", "float32", torch.float16),
    ],
)
def test_a_gpu_computes_in_16_bits_unless_it_is_told_otherwise(device, asked, stored, expected):
    assert startup.choose_dtype(device, Settings("-", dtype=asked), stored) == expected


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (errno.ENOMEM, "Too little memory"),
        (errno.ENOSPC, "A disk is full"),
        (errno.EDQUOT, "A disk is full"),
        (errno.EMFILE, "The system refused"),
    ],
)
def test_an_error_of_the_system_is_called_by_its_name(tiny, monkeypatch, number, expected):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number), "/some/file")

    monkeypatch.setattr(CpuKernels, "matrix", refuse)
    with pytest.raises(StartError, match=f"^{expected}.*{os.strerror(number)}: '/some/file'"):
        LocalEngine(tiny)


def test_a_gpu_start_without_a_c_compiler_says_what_to_install(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(StartError, match=r"a C compiler \(no-such-compiler\).*apt-get install"):
        LocalEngine(tiny, device="cuda")


@pytest.mark.triton
def test_a_damaged_table_of_gpu_tiles_stops_the_start_with_its_name(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_set, "table_path", lambda chip: tmp_path / "tiles.json")
    (tmp_path / "tiles.json").write_text("{")
    with pytest.raises(StartError, match=r"tiles\.json is damaged"):
        startup.make_gpu_kernels(TRITON, torch.float16, Settings("-"))


def test_the_default_thread_count_is_the_cores_that_may_be_used(tiny, monkeypatch):
    monkeypatch.setattr(startup, "usable_cores", lambda: 3)
    assert " on 3 threads" in LocalEngine(tiny).runner.kernels.describe()
