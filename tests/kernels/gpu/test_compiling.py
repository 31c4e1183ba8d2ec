import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from chairlift.kernels import gpu

pytestmark = pytest.mark.slow
SHARED_KB = {80: 163, 89: 99, 90: 227}


@pytest.fixture(scope="module")
def compiled():
    """Other processes compile, because this one has Triton's interpreter switched on."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    def compile_for(capability):
        command = [sys.executable, "-m", "tests.support.cross_compile", str(capability)]
        return list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_KB, pool.map(compile_for, SHARED_KB), strict=True))


def launched_kernels():
    sources = [file.read_text() for file in Path(gpu.__file__).parent.rglob("*.py")]
    return {name for source in sources for name in re.findall(r"^ +(_\w+)\[", source, re.M)}


@pytest.mark.parametrize("capability", SHARED_KB)
def test_every_kernel_compiles_fits_in_shared_memory_and_does_not_spill(compiled, capability):
    variants = compiled[capability]
    assert {variant["name"] for variant in variants} == launched_kernels()
    assert [
        variant for variant in variants if variant["shared"] > SHARED_KB[capability] << 10 or variant["stack"]
    ] == []


@pytest.mark.parametrize("capability", SHARED_KB)
def test_attention_uses_tensor_cores_and_loads_ahead(compiled, capability):
    attention = [variant for variant in compiled[capability] if variant["name"].startswith("_attend")]
    assert all((variant["wgmma"] or variant["mma.sync"]) and variant["cp.async"] for variant in attention)
    assert any(variant["wgmma"] for variant in attention) == (capability == 90)
