import pytest
import torch

from chairlift.kernels.cpu.kernel_set import CpuKernels
from tests.support import oracle
from tests.support.steps import DeltaRuleLayer

# Runs start a sequence or continue it, end inside a block or on its edge, and are on both sides of the shortest length
# that a GPU takes in chunks.
LENGTHS = [150, 33, 19]
HYBRID_STEPS = [
    ([], [(0, 70), (1, 16), (2, 2)]),
    ([2], [(1, 16), (0, 79)]),
    ([1, 0], [(2, 15)]),
    ([2], []),
]


def expected(layer, sequence):
    return oracle.gated_delta_rule(*layer.split(sequence), layer.rule)


def test_hybrid_steps_match_the_token_by_token_rule_in_a_pool_of_nan(kernels, assert_near):
    layer = DeltaRuleLayer(kernels, key_heads=1, value_heads=2, key_size=12, value_size=40, lengths=LENGTHS, bucket=96)
    sequences = layer.random_inputs()
    for sequence, actual in zip(sequences, layer.play(sequences, HYBRID_STEPS), strict=True):
        assert_near(actual, expected(layer, sequence))


def test_on_the_cpu_the_number_of_threads_changes_no_bit():
    """With more threads, the channels and each head's values are cut into more tasks."""
    results = []
    for threads in (1, 4, 16):
        torch.manual_seed(0)
        kernels = CpuKernels(threads)
        layer = DeltaRuleLayer(
            kernels, key_heads=1, value_heads=2, key_size=36, value_size=72, lengths=LENGTHS, bucket=96
        )
        results.append(torch.cat(layer.play(layer.random_inputs(), HYBRID_STEPS)))
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_prompt_that_repeats_one_token_stays_accurate(kernels, assert_near):
    """Equal keys, written at full strength and hardly forgotten, are the hardest case for the chunked form."""
    layer = DeltaRuleLayer(kernels, key_heads=2, value_heads=2, key_size=32, value_size=16, lengths=[130], bucket=130)
    sequence = layer.random_inputs()[0][:1].repeat(130, 1)
    sequence[:, -4:] = torch.tensor([8, 8, -8, -8])
    (actual,) = layer.play([sequence], [([], [(0, 130)])])
    assert_near(actual, expected(layer, sequence))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_sequence_of_nan_leaves_its_neighbour_in_the_batch_alone(kernels, assert_near):
    layer = DeltaRuleLayer(kernels, key_heads=1, value_heads=1, key_size=16, value_size=16, lengths=[20] * 3, bucket=64)
    sequences = layer.random_inputs()
    sequences[0].fill_(torch.nan)
    sequences[2].fill_(torch.nan)
    actual = layer.play(sequences, [([], [(0, 20), (1, 20), (2, 20)])])[1]
    assert_near(actual, expected(layer, sequences[1]))
