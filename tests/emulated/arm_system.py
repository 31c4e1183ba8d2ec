"""Fetches Debian's Python for Arm and the Arm wheels into a folder. It needs no root, and installs nothing here."""

import compileall
import re
import subprocess
import sys
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
DEBIAN_PACKAGES = [PYTHON, "libstdc++6", "libgomp1"]
PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{glibc}_aarch64" for glibc in range(17, 37))]
# Later versions of torch for Arm are CUDA builds, which need several gigabytes of NVIDIA's libraries to start.
# The CPU kernels use torch only to hold and convert tensors.
TORCH = "torch==2.10.0"
TEST_PACKAGES = ["hypothesis", "pytest", "transformers", "triton"]
RARELY_IMPORTED = re.compile(r"/(tests?|testing|transformers/models|_inductor|fontTools|matplotlib|networkx)/")


def fetch_arm_system(root: Path) -> None:
    """Afterwards, `qemu-aarch64 -L root root/usr/bin/PYTHON` can run the tests."""
    if not (root / "usr/bin" / PYTHON).exists():
        unpack_debian_packages(root)
    packages = root / "usr/lib/python3/dist-packages"
    if not (packages / "torch").exists():
        install_wheels(packages)
        # Otherwise the emulated Python would compile each module that it imports, which is slow.
        compileall.compile_dir(root / "usr/lib", rx=RARELY_IMPORTED, quiet=2)


def unpack_debian_packages(root: Path) -> None:
    state = root / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": "/dev/null",  # No package counts as installed, so all dependencies are fetched.
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *DEBIAN_PACKAGES], check=True)
    for package in state.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)


def install_wheels(target: Path) -> None:
    dependencies = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [each for each in dependencies if not each.startswith("torch")]
    pins = [line for line in (REPOSITORY / "constraints.txt").read_text().splitlines() if not line.startswith("torch")]
    constraints = target.with_name("constraints.txt")
    constraints.parent.mkdir(parents=True, exist_ok=True)
    constraints.write_text("\n".join(pins))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    pip += [f"--target={target}", *(f"--platform={platform}" for platform in PLATFORMS)]
    # pip would choose torch's dependencies for this machine, and so fetch NVIDIA's libraries.
    torch_dependencies = ["filelock", "fsspec", "networkx", "sympy", "typing-extensions"]
    subprocess.run([*pip, f"--constraint={constraints}", *wanted, *TEST_PACKAGES, *torch_dependencies], check=True)
    subprocess.run([*pip, "--no-deps", TORCH], check=True)


def describe_processor(root: Path, system: Path, part: str, features: str) -> None:
    """Make a root folder for one processor, with the system's libraries and the processor's /proc/cpuinfo.

    qemu 7.2 would otherwise show this machine's /proc/cpuinfo to the emulated program.
    """
    proc = root / "proc"
    proc.mkdir(parents=True, exist_ok=True)
    for folder in ("lib", "usr"):
        if not (root / folder).exists():
            (root / folder).symlink_to(system / folder)
    fields = {"processor": 0, "Features": features, "CPU implementer": "0x41", "CPU architecture": 8, "CPU part": part}
    (proc / "cpuinfo").write_text("".join(f"{name}\t: {value}\n" for name, value in fields.items()))
    (proc / "1").mkdir(exist_ok=True)  # A listing of /proc now shows this folder, and psutil needs a process in it.
