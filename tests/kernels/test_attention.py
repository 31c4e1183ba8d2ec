import pytest
import torch

from chairlift.kernels.interface import Heads
from tests.support import oracle
from tests.support.engines import SLOW_TRITON, TRITON_FORMATS
from tests.support.steps import AttentionLayer

# Each step is (rows that decode, chunks). Chunks follow cached context, end mid-block, and can be a single token.
LENGTHS = [300, 34, 67, 2]
HYBRID_STEPS = [
    ([], [(0, 150), (1, 31), (3, 1)]),
    ([1, 3], [(2, 1), (0, 148)]),
    ([0, 1], [(2, 65)]),
    ([2, 1, 0], []),
]
HYBRID_HEADS = {  # Each with whether it has head norms.
    "plain": (Heads(queries=4, kv=2, size=64), False),
    "odd sizes": (Heads(queries=3, kv=1, size=24), True),
    "groups of 7 in a window": (Heads(queries=7, kv=1, size=128, window=70), True),
    "short window": (Heads(queries=2, kv=2, size=16, window=5), False),
    "without the first key": (Heads(queries=2, kv=1, size=16, skips_first_key=True), False),
}
QUICK_IN_THE_INTERPRETER = [("float16", "odd sizes"), ("float16", "short window")]


def hybrid_cases():
    for name in HYBRID_HEADS:
        yield "cpu", name
        for dtype in TRITON_FORMATS:
            marks = pytest.mark.triton if (dtype, name) in QUICK_IN_THE_INTERPRETER else SLOW_TRITON
            yield pytest.param(dtype, name, marks=marks)


@pytest.mark.parametrize(("kernels", "name"), list(hybrid_cases()), indirect=["kernels"])
def test_hybrid_steps_match_torch_in_a_pool_of_nan(kernels, assert_near, name):
    heads, head_norms = HYBRID_HEADS[name]
    layer = AttentionLayer(kernels, heads, LENGTHS, bucket=192, head_norms=head_norms)
    inputs = layer.random_inputs()
    for sequence, actual in zip(inputs, layer.play(inputs, HYBRID_STEPS), strict=True):
        assert_near(actual, oracle.attention(sequence, heads, layer.rotation), torch.float16)


def test_a_block_past_two_to_the_31_elements_is_addressed_rightly(kernels, assert_near):
    heads = Heads(2, 1, 64)
    block = kernels.kv_block(heads)
    layer = AttentionLayer(kernels, heads, [40], bucket=40, first_block=2**31 * block.dtype.itemsize // block.nbytes)
    (sequence,) = layer.random_inputs()
    (actual,) = layer.play([sequence], [([], [(0, 39)]), ([0], [])])
    assert_near(actual, oracle.attention(sequence, heads, layer.rotation), torch.float16)


def test_three_rows_after_four_in_one_bucket_write_only_three_slots(kernels, assert_near):
    heads = Heads(2, 1, 32)
    layer = AttentionLayer(kernels, heads, [2] * 4, bucket=4)
    inputs = layer.random_inputs()
    layer.step([0, 1, 2, 3], [], torch.stack([sequence[0] for sequence in inputs]))
    actual = layer.step([0, 1, 2], [], torch.stack([sequence[1] for sequence in inputs[:3]]))
    halves = layer.cache.view(torch.float16) if layer.cache.dtype == torch.int8 else layer.cache
    scale_halves = 2 if layer.cache.dtype == torch.int8 else 0  # On a CPU, each key and value has a float32 scale.
    assert halves.isfinite().sum() == (4 + 3) * 2 * (heads.size + scale_halves)
    expected = [oracle.attention(sequence, heads, layer.rotation)[1] for sequence in inputs[:3]]
    assert_near(actual, torch.stack(expected), torch.float16)


@pytest.mark.parametrize("window", [None, 100])
def test_on_the_cpu_chunking_changes_no_bit(cpu, window):
    heads = Heads(6, 2, 64, window)
    sequence = torch.randn(600, 640)

    def attend(steps):
        return AttentionLayer(cpu, heads, [600], bucket=600).play([sequence], steps)[0]

    whole = attend([([], [(0, 600)])])
    assert torch.equal(attend([([0], [])] * 600), whole)
    assert torch.equal(attend([([], [(0, count)]) for count in (7, 250, 1, 33, 309)]), whole)
