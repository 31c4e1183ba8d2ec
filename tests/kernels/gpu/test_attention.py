"""What only the GPU's attention has: split-K, short spans, and the FP8 cache."""

import pytest
import torch

from chairlift.kernels.gpu.attention.plan import AttentionPlan
from chairlift.kernels.interface import Heads
from tests.support import oracle
from tests.support.engines import SLOW_IF_INTERPRETED
from tests.support.steps import AttentionLayer

pytestmark = pytest.mark.triton


def last_tokens(kernels, heads, contexts, tokens, scale=1, float8_cache=False):
    """One step that computes these numbers of tokens after these cached contexts. Gives its layer and the errors."""
    lengths = [context + count for context, count in zip(contexts, tokens, strict=True)]
    has_prompts = max(tokens) > 1
    layer = AttentionLayer(kernels, heads, lengths, bucket=max(64, sum(tokens)), has_prompts=has_prompts)
    sequences = [sequence * scale for sequence in layer.random_inputs()]
    layer.fill_cache(sequences, contexts)
    step = ([], list(enumerate(tokens))) if has_prompts else (list(range(len(tokens))), [])
    actual = torch.cat(layer.play(sequences, [step], computed=contexts))
    expected = [
        oracle.attention(sequence, heads, layer.rotation, last=count, float8_cache=float8_cache)
        for sequence, count in zip(sequences, tokens, strict=True)
    ]
    return layer, actual, torch.cat(expected)


def plan_of(layer):
    launches = layer.kernels.attention_launches(layer.heads, layer.batch)
    return AttentionPlan.of(layer.kernels.plan_attention(layer.heads, layer.batch), launches)


def test_a_short_chunk_on_a_long_context_is_split_and_merged(kernels_for, assert_near):
    """The second span's last part starts within it, so its first tokens see none of that part's keys."""
    kernels = kernels_for(multiprocessors=4)
    layer, actual, expected = last_tokens(kernels, Heads(4, 1, 16), contexts=[480], tokens=[62])
    assert plan_of(layer).long_count[0] == 2
    assert_near(actual, expected)
    layer.replay()  # The merge must have left its counters at zero.
    assert layer.out.data[:62].isfinite().all()


@pytest.mark.parametrize("window", [None, 100])
def test_spans_of_drafts_share_the_lanes_with_decodes(kernels_for, assert_near, window):
    kernels = kernels_for(multiprocessors=4)
    heads = Heads(4, 1, 16, window)
    layer, actual, expected = last_tokens(kernels, heads, contexts=[125, 60, 0, 70, 3], tokens=[8, 5, 2, 1, 9])
    assert plan_of(layer).long_count[0] == 1
    assert_near(actual, expected)


@pytest.mark.parametrize(("context", "tokens"), [(200, 1), pytest.param(480, 62, marks=SLOW_IF_INTERPRETED)])
def test_a_sink_counts_once_however_many_parts_the_keys_are_split_into(kernels_for, assert_near, context, tokens):
    kernels = kernels_for(multiprocessors=4)
    heads = Heads(4, 1, 16, sinks=torch.tensor([6.0, -200.0, 200.0, 4.0], device=kernels.device.where))
    _, actual, expected = last_tokens(kernels, heads, contexts=[context], tokens=[tokens])
    assert_near(actual, expected)


def test_a_decode_with_more_parts_than_are_merged_at_once_is_right(kernels_for, assert_near):
    kernels = kernels_for(multiprocessors=16)
    layer, actual, expected = last_tokens(kernels, Heads(6, 1, 512), contexts=[330, 20], tokens=[1, 1])
    assert plan_of(layer).tile_starts[1] > 4 * plan_of(layer).share[0]
    assert_near(actual, expected)


@pytest.mark.parametrize(("capability", "size"), [(80, 3000), (90, 3000), (90, 1e-3)])
def test_an_fp8_cache_keeps_its_precision_at_any_magnitude(kernels_for, capability, size):
    """Without scales, 3,000 would saturate and 0.001 would round to nothing."""
    kernels = kernels_for(capability=capability, float8_cache=True)
    heads = Heads(4, 2, 24, scale=0.2 / size**2)
    _, actual, expected = last_tokens(kernels, heads, [30, 9], tokens=[20, 1], scale=size, float8_cache=True)
    tolerance = 4 * torch.finfo(kernels.dtype).eps
    torch.testing.assert_close(actual.double() / size, expected / size, atol=tolerance, rtol=tolerance)
