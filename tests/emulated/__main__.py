"""Runs the CPU kernels' tests and a real model under qemu, on processors that are not here.

Usage: python -m tests.emulated PROCESSOR [PYTEST_ARGUMENT ...]

It needs Debian on x86, with the qemu-user package. The first run for Arm fetches Python and the wheels, which take
2.4 GB in ~/.cache/chairlift/arm. `selection.py` lists the tests, and pytest's `-k` narrows them.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.emulated.arm_system import PYTHON, REPOSITORY, describe_processor, fetch_arm_system


class Processor(NamedTuple):
    qemu_cpu: str
    instruction_set: str  # The name of the `InstructionSet` that Chairlift must choose.
    arm_part: str = ""  # The "CPU part" and the "Features" of /proc/cpuinfo. They are empty for x86.
    arm_features: str = ""


ARM_V8_2 = "fp asimd crc32 atomics fphp asimdhp asimdrdm lrcpc asimddp"
PROCESSORS = {
    # qemu 7.2 has no Neoverse V1, so its processor with all features stands in.
    "neoverse-v1": Processor("max,pauth=off,sve256=on", "NEON BF16", "0xd40", f"{ARM_V8_2} sve i8mm bf16"),
    "neoverse-n1": Processor("neoverse-n1", "NEON DotProd", "0xd0c", ARM_V8_2),
    "piledriver": Processor("Opteron_G5,check=off", "Plain LLVM"),  # It has AVX, but no AVX2.
}


def emulated_python(name: str) -> list[str]:
    processor = PROCESSORS[name]
    if not processor.arm_part:
        return ["qemu-x86_64", "-cpu", processor.qemu_cpu, sys.executable]
    system = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "chairlift" / "arm"
    fetch_arm_system(system)
    root = system / "processors" / name
    describe_processor(root, system, processor.arm_part, processor.arm_features)
    return ["qemu-aarch64", "-cpu", processor.qemu_cpu, "-L", str(root), str(system / "usr/bin" / PYTHON)]


def main(name: str, *pytest_arguments: str) -> int:
    guest = [*emulated_python(name), "-m", "tests.emulated.guest", sys.executable, PROCESSORS[name].instruction_set]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY / "src"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run([*guest, *pytest_arguments], cwd=REPOSITORY, env=environment, check=False).returncode


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PROCESSORS:
        sys.exit(f"{__doc__}\nThe processors are {', '.join(PROCESSORS)}.")
    sys.exit(main(*sys.argv[1:]))
