"""Runs trials under NVIDIA's compute-sanitizer. `python -m tests.gpu_check.sanitizer GROUP` is the watched program.

The trials have real widths, and so the kernels that the engine runs. They have few rows, since the tools are slow.
"""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

from chairlift.kernels.weight_format import INT4, INT8
from tests.gpu_check import layers, products
from tests.gpu_check.attention import attention_trials, heads_of, steps
from tests.gpu_check.card import Card, sized
from tests.gpu_check.cases import MAX_ERROR_LENGTH, Figure
from tests.gpu_check.compiling import compile_launches
from tests.gpu_check.encoder import encoder_trials
from tests.gpu_check.models import shape_of
from tests.gpu_check.tower import tower_trials
from tests.gpu_check.trials import build, check, launch_once
from tests.support.engines import ON_GPU

SHAPE = shape_of("qwen3-0.6b")
FEW_EXPERTS = products.QWEN3_30B_EXPERTS._replace(routed=4, chosen=2)
FEW_ROWS = sized([1, 16, 32, 64, 256], toy=[20])
GROUPS = {
    "delta rule": layers.delta_rule_trials(sized([(1, 150), (2, 1)], toy=[(1, 20)])),
    "products": {
        f"{builder.__name__} of {rows} rows in {stored.name}": partial(builder, *sizes, rows)
        for stored in (INT4, INT8)
        for builder, sizes in [
            (products.product, [products.Projection(*sized((2048, 256), toy=(128, 32)), stored)]),
            (products.experts, [FEW_EXPERTS, stored]),
        ]
        for rows in FEW_ROWS
    },
    "attention": attention_trials(
        heads_of(SHAPE), steps([(2, 600, 1), (2, 300, 4), (1, 600, 64), (1, 0, 200)], toy=[(2, 40, 1)])
    ),
    "other kernels": layers.rowwise_trials(SHAPE, tokens=4)
    | layers.sampling_trials(SHAPE["vocab_size"], row_counts=[1])
    | layers.lora_trials(row_counts=[16])
    | encoder_trials([(2, sized(100, toy=20))])
    | tower_trials(patches=sized(100, toy=20)),
}
FOUND_ERRORS = 86  # An exit status that Python does not use.
OPTIONS = [
    f"--error-exitcode={FOUND_ERRORS}",
    "--kernel-name-exclude=regex=^(_Z|[^_])",  # Our kernels' names begin with an underscore, and are not mangled C++.
    "--launch-timeout=0",  # Importing torch can take longer than the sanitizer would wait for the first CUDA call.
    "--print-limit=5",
    "--show-backtrace=device",
]
TOOL_OPTIONS = {
    "memcheck": ["--report-api-errors=no"],  # Libraries probe CUDA with calls that fail.
    "racecheck": ["--racecheck-detect-level=error"],  # Its warnings are about accesses within one warp.
}
# Otherwise torch cuts tensors from large allocations, inside which a stray access does not show.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
PREFIX = "========="  # Of the sanitizer's own lines.
FINISHED = "trials ran to their end"
MAX_DETAILS_LENGTH = 8000


def find_sanitizer():
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{toolkit}/bin")


def sanitize(tool, group, context):
    """The sanitizer starts no program without a GPU's driver, so a rehearsal runs the program alone."""
    program = find_sanitizer()
    if ON_GPU and not program:
        yield Figure(tool, remark="compute-sanitizer is not installed")
        return
    kernels = context.card.kernels()
    compile_launches(partial(launch_once, builder, kernels) for builder in GROUPS[group].values())
    watcher = [program, f"--tool={tool}", *OPTIONS, *TOOL_OPTIONS[tool]] if ON_GPU else []
    result = subprocess.run(
        [*watcher, sys.executable, "-P", "-m", __name__, group],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    yield verdict(tool, result.returncode, result.stdout)


def verdict(tool, status, output):
    """The sanitizer can exit with 0 although its program has crashed, so the program must also say that it ended."""
    figure = Figure(tool, details=output[-MAX_DETAILS_LENGTH:])
    finished = re.search(rf"^(\d+) {FINISHED}$", output, re.MULTILINE)
    findings = re.findall(rf"^{PREFIX} +(?!COMPUTE-SANITIZER)(\S.*)", output, re.MULTILINE)
    exceptions = re.findall(r"^[\w.]*Error\b.*", output, re.MULTILINE)
    if "Device not supported" in output:
        figure.remark = "compute-sanitizer does not support this device"
    elif status == 0 and finished:
        figure.value = int(finished[1])
        figure.unit = FINISHED
    else:
        causes = findings if status == FOUND_ERRORS else exceptions[-1:] + findings
        figure.error = causes[0][:MAX_ERROR_LENGTH] if causes else f"it ended early, with status {status}"
    return figure


def main(group):
    """The outputs are compared too, since the sanitizer's slow and uneven timing can bring a race out."""
    kernels = Card().kernels()
    for name, builder in GROUPS[group].items():
        print(name, flush=True)
        check(build(builder, kernels), repeats=0)
    print(len(GROUPS[group]), FINISHED)


if __name__ == "__main__":
    main(sys.argv[1])
