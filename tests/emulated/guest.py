"""Runs inside the emulator: detects the processor, has the real machine compile the kernels, and runs the tests."""

import json
import os
import subprocess
import sys

import pytest
from numba.core.codegen import JITCPUCodegen

from chairlift.kernels.cpu.codegen.instructions import host_instructions
from tests.emulated.precompile import TARGET_VARIABLE
from tests.emulated.selection import SELECTED_TESTS


def main(native_python: str, expected_instruction_set: str, *pytest_arguments: str) -> int:
    target = JITCPUCodegen("detect").magic_tuple()
    _, processor, _ = target
    print(f"Chairlift detects {host_instructions().name}, and Numba compiles for {processor}.", flush=True)
    assert host_instructions().name == expected_instruction_set

    arguments = ["-q", "-m", "not triton", "-p", "tests.emulated.selection", *SELECTED_TESTS, *pytest_arguments]
    print("Compiling the kernels outside the emulator. Failures here mean nothing.", flush=True)
    precompile = [native_python, "-m", "pytest", *arguments, "-p", "tests.emulated.precompile", "--no-summary"]
    subprocess.run([*precompile, "--tb=no"], env=os.environ | {TARGET_VARIABLE: json.dumps(target)}, check=False)
    print("Running the tests in the emulator.", flush=True)
    return pytest.main([*arguments, "-rPfE", "--tb=short", "--disable-warnings"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
