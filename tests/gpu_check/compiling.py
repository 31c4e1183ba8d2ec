"""Compiles Triton kernels on all cores, before they are needed. Triton alone compiles each at its first launch."""

import contextlib
import functools
import multiprocessing
import multiprocessing.connection
import traceback
from unittest import mock

import triton
from triton.runtime.cache import triton_key
from triton.runtime.jit import KernelInterface

from chairlift.kernels.devices import usable_cores
from chairlift.kernels.gpu.graphs import gc_paused


def compile_launches(functions):
    """Calls the functions with their launches left out, and puts the kernels of those launches into Triton's cache.

    This only saves time, so it reports no failure. A fault shows again when the function is called in earnest.
    """
    with launches_collected() as jobs:
        for function in functions:
            try:
                function()
            except Exception:
                traceback.print_exc(limit=-3)
    if jobs:
        triton_key()  # It hashes Triton's library of 400 MB, once in a process. Otherwise every fork would do that.
    with gc_paused():  # In a fork, the garbage collector could free something of CUDA's.
        run_in_forks(jobs.values())


@contextlib.contextmanager
def launches_collected():
    """Inside it no kernel is launched. It gives a job for each variant that this process has not yet loaded."""
    jobs = {}
    compile_variant = triton.JITFunction._do_compile

    def collect(function, key, *arguments):
        jobs[function, key] = functools.partial(compile_variant, function, key, *arguments)

    def without_launch(function, grid):
        return functools.partial(function.run, grid=grid, warmup=True)

    with (
        mock.patch.object(triton.JITFunction, "_do_compile", collect),
        mock.patch.object(KernelInterface, "__getitem__", without_launch),
    ):
        yield jobs


def run_in_forks(jobs):
    """A fork needs nothing pickled or imported, and a compiler that crashes ends only its own job."""
    running = {}

    def wait_for_one():
        for sentinel in multiprocessing.connection.wait(running):
            running.pop(sentinel).join()

    for job in jobs:
        if len(running) == usable_cores():
            wait_for_one()
        process = multiprocessing.get_context("fork").Process(target=compile_with_launcher, args=[job])
        process.start()
        running[process.sentinel] = process
    while running:
        wait_for_one()


def compile_with_launcher(job):
    """Triton 3.6 also builds a C launcher for each kernel. Neither step calls CUDA, which a fork may not do."""
    with contextlib.suppress(Exception):
        kernel = job()
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
