"""A pytest plugin that fills the kernel cache for another processor, because compiling under an emulator is very slow.

Numba is made to compile for the target in `TARGET_VARIABLE`, and the machine code is never called. So the tests run
only to reach their kernels, and their results mean nothing. A kernel that they miss is compiled under the emulator.
"""

import json
import os

import torch
from llvmlite import binding

TARGET_VARIABLE = "CHAIRLIFT_TEST_TARGET"  # A JSON list: LLVM's triple, the processor's name, and its features.


def pytest_load_initial_conftests():
    """This hook runs before anything imports Numba."""
    triple, os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = json.loads(os.environ[TARGET_VARIABLE])
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = binding.get_default_triple = binding.targets.get_default_triple = lambda: triple

    from chairlift.kernels.cpu.codegen.compiler import CompiledFunction

    compile_function = CompiledFunction.__init__

    def compile_but_never_call(self, *arguments):
        compile_function(self, *arguments)
        self.call = lambda *words: None

    CompiledFunction.__init__ = compile_but_never_call
    torch.testing.assert_close = lambda *tensors, **tolerances: None  # Lets a test go on to its later kernels.
