"""A pytest plugin that keeps few tests, for an emulator's sake, but enough to execute all of a model's CPU kernels."""

import re

import pytest

# For each file, a regular expression that the names of the selected tests contain.
SELECTED_TESTS = {
    "tests/kernels/cpu/test_team.py": r"every_task_runs_once.*\[7\]|wait_for_a_long_task",
    "tests/kernels/cpu/test_layouts.py": (
        r"(gated_product|cannot_overflow_with|come_back).*\[host-(bfloat16|float16|int8|Q4_0|Q4_K|Q6_K|IQ4_XS)\]"
        r"|same_bits.*\[host-Q4_K\]|packer.*dtype0|an_order.*AWQ"
    ),
    "tests/kernels/cpu/test_attention_plans.py": r"matches_torch\[size 72-(this host's|8 bits)|nan_.*key-this",
    "tests/kernels/cpu/test_rowwise.py": r"",
    "tests/kernels/test_encoder.py": r"^(?!.*-64-)",  # All but the long runs.
    "tests/kernels/test_gated_delta_rule.py": r"token_by_token",
    "tests/kernels/test_lora.py": r"",
    "tests/kernels/test_matmul.py": r"gathering.*dtype0",
    "tests/kernels/test_moe.py": r"same_expert",
    "tests/kernels/test_sampling.py": r"penalties.*True|likeliest|extreme",
    "tests/emulated/real_answer.py": r"",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A selected test runs even if it is marked as slow."""
    items[:] = [item for item in items if re.search(SELECTED_TESTS[item.nodeid.partition("::")[0]], item.name)]
    for item in items:
        item.own_markers = [marker for marker in item.own_markers if marker.name != "slow"]
