"""Checks and measures the GPU path. Without a GPU it runs the same code at toy sizes, and its figures mean nothing."""

import argparse
import importlib.metadata
import importlib.util
import json
import platform
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

from chairlift.bin.terminal import print_table, show
from tests.gpu_check import engine, kernels
from tests.gpu_check.card import Card, Figure
from tests.support.engines import ON_GPU

ROOT = Path(__file__).parents[2]
PARTS = ("correct", "kernels", "engine")


def correct(options):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "triton", "-k", options.filter]
    if ON_GPU and importlib.util.find_spec("xdist") and not options.filter:
        command += ["--numprocesses", "8"]  # Compiling takes most of the time.
    status = subprocess.run([*command, "tests/kernels", "tests/engine/model"], cwd=ROOT, check=False).returncode
    yield Figure("tests", error=f"pytest exited with status {status}" if status else None)


def measured(cases, options):
    """A case that fails does not cost the others their run."""
    for name, measure in cases:
        if options.filter in name:
            try:
                yield from (figure._replace(case=f"{name} {figure.case}".strip()) for figure in measure())
            except Exception as error:
                traceback.print_exc()
                yield Figure(name, error=repr(error)[:200])


def parse_arguments():
    parser = argparse.ArgumentParser("bin/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all three by default")
    parser.add_argument("-k", "--filter", default="", help="only the cases whose name holds this")
    parser.add_argument("--full", action="store_true", help="every shape and size, which takes several minutes")
    parser.add_argument("--sweep", action="store_true", help="also try other tile sizes for attention")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    return options


def main():
    options, card, rows = parse_arguments(), Card(), []
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")}
    report = {"card": card.name, "python": platform.python_version(), "cuda": torch.version.cuda, **versions}
    report |= {"seconds": {}, "figures": []}
    for part in options.parts or PARTS:
        began, cases = time.perf_counter(), {"kernels": kernels.cases, "engine": engine.cases}.get(part)
        for figure in measured(cases(card, options), options) if cases else correct(options):
            value = f"{show('', figure.value)} {figure.unit}" if figure.unit else "passed"
            shares = (show("_share", figure.limit_share), show("", figure.times_peer), figure.peer or "")
            rows.append([part, figure.case, f"FAILED: {figure.error}" if figure.error else value, *shares])
            print(*rows[-1], file=sys.stderr, flush=True)
            report["figures"].append({"part": part, **figure._asdict()})
            report["seconds"][part] = time.perf_counter() - began
            options.out.write_text(json.dumps(report, indent=1))  # So that a run that is cut short keeps its figures.
    if not rows:
        sys.exit(f"No case has {options.filter!r} in its name. Some need --full.")
    print(f"\n{card.name}; " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    print_table(["part", "case", "result", "of limit", "times", "peer"], rows, "left")
    sys.exit(any(figure["error"] for figure in report["figures"]))


if __name__ == "__main__":
    main()
