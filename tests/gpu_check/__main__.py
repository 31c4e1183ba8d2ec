"""Checks and measures the GPU path. Without a GPU it runs the same code at toy sizes, and its figures mean nothing."""

import argparse
import functools
import importlib.metadata
import json
import platform
import sys
import tempfile
import time
from pathlib import Path

import torch

from chairlift.bin.terminal import print_table, show
from chairlift.kernels.gpu.toolchain import missing_build_tools
from tests.gpu_check import engine_cases, kernel_cases
from tests.gpu_check.card import card_name
from tests.gpu_check.correct import run_tests
from tests.gpu_check.isolation import run_isolated
from tests.support.engines import ON_GPU

PARTS = {
    "correct": run_tests,
    "kernels": functools.partial(run_isolated, kernel_cases.cases),
    "engine": functools.partial(run_isolated, engine_cases.cases),
}


def parse_arguments():
    parser = argparse.ArgumentParser("bin/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all three by default")
    parser.add_argument("-k", "--filter", default="", help="only the cases whose name holds this")
    parser.add_argument("--full", action="store_true", help="every shape and size, which takes several minutes")
    parser.add_argument("--sweep", action="store_true", help="also try other tile sizes for attention")
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for each case; default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    options = parser.parse_args()
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part}")
    return options


def table_row(part, figure):
    if figure.error:
        result = f"FAILED: {figure.error}"
    elif figure.unit:
        result = f"{show('', figure.value)} {figure.unit}"
    else:
        result = "passed"
    share = show("_share", figure.limit_share)
    return [part, figure.case, result, share, show("", figure.times_peer), figure.peer or ""]


def main():
    options = parse_arguments()
    if ON_GPU and missing_build_tools():
        sys.exit(missing_build_tools())
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")}
    report = {"card": card_name(), "python": platform.python_version(), "cuda": torch.version.cuda, **versions}
    report |= {"seconds": {}, "figures": []}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for part in options.parts or PARTS:
            began = time.perf_counter()
            for figure in PARTS[part](options):
                rows.append(table_row(part, figure))
                print(*rows[-1], file=sys.stderr, flush=True)
                report["figures"].append({"part": part, **figure._asdict()})
                report["seconds"][part] = time.perf_counter() - began
                options.out.write_text(json.dumps(report, indent=1))  # A run that is cut short keeps its figures.
    if not rows:
        sys.exit(f"No case has {options.filter!r} in its name. Some need --full.")
    print(f"\n{report['card']}; " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    print_table(["part", "case", "result", "of limit", "times", "peer"], rows, "left")
    sys.exit(1 if any(figure["error"] for figure in report["figures"]) else 0)


if __name__ == "__main__":
    main()
