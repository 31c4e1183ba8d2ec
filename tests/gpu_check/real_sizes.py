"""Rehearses the trials at their real sizes without a GPU, on torch's meta device, whose tensors hold no values.

Usage: TRITON_INTERPRET=0 python -m tests.gpu_check.real_sizes [--compile] [TEXT ...]

It runs the parts `kernels` and `sweep`, and the sanitizer's trials, as if on an H100. That finds wrong shapes, tensors
on the wrong device, waits inside a graph, and arguments that torch's CUDA kernels refuse.
"""

import argparse
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import KernelInterface

from chairlift.kernels.gpu import kernel_set
from chairlift.kernels.gpu.tiles import Chip
from tests.support import engines, oracle
from tests.support.cross_compile import Driver
from tests.support.meta_gpu import MetaGpu, aten

engines.ON_GPU = True  # The modules below choose their sizes when they are imported.

from tests.gpu_check import baselines, compiling, plan, sanitizer, trials  # noqa: E402
from tests.gpu_check.card import Card  # noqa: E402
from tests.gpu_check.cases import Context  # noqa: E402

H100 = Chip(capability=90, multiprocessors=132)


class ReadableMetaGpu(MetaGpu):
    """Outside a graph the host may read a tensor, as the checks do. It then gets zeros."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        mark = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: 1.0)
        self.marks = SimpleNamespace(mark=lambda: mark)
        monkeypatch.setattr(Chip, "current", lambda: H100)
        monkeypatch.setattr(kernel_set, "GraphRecorder", lambda: None)
        monkeypatch.setattr(oracle, "assert_drawn_from", lambda *arguments, **options: None)
        monkeypatch.setattr(trials, "check", partial(trials.check, repeats=1))
        # torch picks no attention backend for the meta device, and its rule for int4 expects a fake tensor.
        monkeypatch.setattr(baselines, "sdpa_kernel", lambda backend: torch.no_grad())
        monkeypatch.setattr(torch.Tensor, "fake_device", torch.device("cuda"), raising=False)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if not self._is_capturing and operation.overloadpacket is aten._local_scalar_dense and arguments[0].is_meta:
            return 0
        is_to_host = operation.overloadpacket is aten._to_copy and keywords.get("device") == torch.device("cpu")
        if not self._is_capturing and is_to_host and arguments[0].is_meta:
            return torch.zeros(arguments[0].shape, dtype=keywords.get("dtype") or arguments[0].dtype)
        return super().__torch_dispatch__(operation, types, arguments, keywords)


def compile_at_each_launch(monkeypatch):
    """Returns the names of the kernels that a launch has had to compile, because they were not compiled ahead."""
    late = []

    def launch(function, grid, *arguments, **keywords):
        kernel = function.run(*arguments, grid=grid, warmup=True, **keywords)
        if kernel.metadata.shared > H100.shared_bytes:
            raise OutOfResources(kernel.metadata.shared, H100.shared_bytes, "shared memory")

    def note_compilation(*, src, cache_hit, **_):
        if not cache_hit:
            late.append(src.name)

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda function, grid: partial(launch, function, grid))
    triton.knobs.compilation.listener = note_compilation
    return late


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("filters", nargs="*", default=[""], metavar="TEXT", help="only the cases whose name holds it")
    parser.add_argument("--compile", action="store_true", help="also compile every launch for Hopper")
    options = parser.parse_args()
    cases = [case for case in plan.all_cases(full=True) if case.part in ("kernels", "sweep")]
    cases += [plan.kernel_case("sanitized", group, builders) for group, builders in sanitizer.GROUPS.items()]

    triton.runtime.driver.set_active(Driver(H100.capability))
    faults = []
    late = []
    with pytest.MonkeyPatch.context() as monkeypatch, ReadableMetaGpu(monkeypatch):
        if options.compile:
            late = compile_at_each_launch(monkeypatch)
        else:
            monkeypatch.setattr(compiling, "run_in_forks", lambda jobs: None)
        context = Context(Card(), scratch=None, time_limit=None, earlier={})
        for case in cases:
            if any(text in case.name for text in options.filters):
                figures = {figure.name: figure for figure in case.measure(context)}.values()
                faults += [f"{case.name}, {each.name}: {each.details}" for each in figures if each.is_from_fault]
                peers = sorted({peer for figure in figures for peer in figure.peers})
                print(f"{case.name}: {len(figures)} figures, beside {', '.join(peers) or 'nothing'}", flush=True)
    faults += [f"{name} was not compiled ahead" for name in late]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
