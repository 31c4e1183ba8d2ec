"""Checks and measures the GPU path. Without a GPU it runs the same code at toy sizes, and its figures mean nothing."""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import msgspec

from chairlift.kernels.gpu.tile_table import table_path
from chairlift.kernels.gpu.toolchain import missing_build_tools
from tests.gpu_check import plan
from tests.gpu_check.card import current_chip
from tests.gpu_check.isolation import Supervisor
from tests.gpu_check.report import Report, describe_machine
from tests.support.engines import ON_GPU

USUAL_PARTS = ["smoke", "kernels", "engine", "correct", "sanitizer", "cpu"]
PARTS = [*USUAL_PARTS, "sweep"]
CLOSING_SECONDS = 5  # Of the deadline, for ending the processes, printing the report and deleting the models.
FAILED = 1
INCOMPLETE = 3


def parse_arguments():
    parser = argparse.ArgumentParser("bin/gpu-check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all but the last")
    add("-k", "--filter", action="append", metavar="TEXT", help="only the cases whose name holds this; repeatable")
    add("--list", action="store_true", help="only print the cases' names, in their order")
    add("--full", action="store_true", help="also the engine with an 8B model, which writes 16 GB of files")
    add("--sweep", action="store_true", help="also search for faster tiles, and save their table beside the report")
    add("--deadline", type=float, default=math.inf, metavar="SECONDS", help="end the whole run within this time")
    add("--time-limit", type=float, metavar="SECONDS", help="fail a case that gives no figure for this long")
    add("--out", type=Path, default=Path("gpu-check.json"), metavar="FILE", help="the report; default: %(default)s")
    add("--resume", type=Path, metavar="FILE", help="go on from this report, without the cases that passed in it")
    options = parser.parse_args()
    for part in options.parts:
        if part not in PARTS:
            parser.error(f"there is no part {part}")
    if not (options.deadline > 0 and (options.time_limit is None or 0 < options.time_limit <= 1e6)):
        parser.error("--deadline and --time-limit take a positive number of seconds")
    return options


def chosen_cases(options):
    """If the part `correct` is named, a filter that matches none of the cases selects its tests by their names."""
    parts = [*(options.parts or USUAL_PARTS), *(["sweep"] if options.sweep else [])]
    cases = [case for case in plan.all_cases(options.full) if case.part in parts]
    filters = options.filter or [""]
    chosen = [case for case in cases if any(text in case.name for text in filters)]
    for text in filters:
        if any(text in case.name for case in cases):
            continue
        if "correct" not in options.parts:
            sys.exit(f"No case has {text!r} in its name. --list prints the names. Some cases need --full or --sweep.")
        chosen.append(plan.named_tests_case(text))
    return [case._replace(time_limit=options.time_limit or case.time_limit) for case in chosen]


def first_report(earlier_path):
    machine = describe_machine()
    if not earlier_path:
        return Report(machine)
    try:
        report = Report.read(earlier_path)
    except (OSError, msgspec.MsgspecError) as error:
        sys.exit(f"Cannot go on from {earlier_path}: {error}")
    for name, value in machine.items():
        if report.machine.get(name) != value:
            sys.exit(f"Cannot go on from {earlier_path}: its {name} was {report.machine.get(name)}, and is {value}.")
    return report


def main():
    options = parse_arguments()
    cases = chosen_cases(options)
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    if ON_GPU and missing_build_tools():
        sys.exit(missing_build_tools())
    report = first_report(options.resume)
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        report.save(options.out)
    except OSError as error:
        sys.exit(f"Cannot write the report to {options.out}: {error.strerror}.")

    began = float(os.environ.get("GPU_CHECK_BEGAN", time.time()))  # The launcher's time counts against the deadline.
    deadline = time.monotonic() + began - time.time() + options.deadline - CLOSING_SECONDS
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        Supervisor(report, partial(report.save, options.out), Path(scratch), deadline).run(cases)
        return conclude(report, cases, options.out)


def conclude(report, cases, path):
    """Prints the report and what to do next, and returns the exit status."""
    report.print()
    if report.tiles():
        table = table_path(current_chip())
        advice = f"To use them, copy it to {table.resolve()}." if ON_GPU else "Without a GPU they mean nothing."
        print(f"The faster tiles are in {path.with_name(table.name)}. {advice}")
    outcomes = [report.cases[case.name] for case in cases]
    if all(outcome.status in ("passed", "unavailable") for outcome in outcomes):
        return 0
    print(f"To go on with the cases that have not passed, add --resume {path}")
    return FAILED if any(outcome.first_error for outcome in outcomes) else INCOMPLETE


if __name__ == "__main__":
    sys.exit(main())
