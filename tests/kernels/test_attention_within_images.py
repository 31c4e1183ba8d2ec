from dataclasses import replace

import pytest
import torch

from chairlift.kernels.interface import Heads
from tests.support import oracle
from tests.support.steps import AttentionLayer

LENGTH = 150
IMAGES = [slice(3, 9), slice(11, 140)]  # The second is longer than a window, a span and a tile of keys.
CHUNKS = [10, 135, 5]


@pytest.mark.parametrize("span_tokens", [None, pytest.param(4, marks=pytest.mark.slow)], ids=["long", "short"])
def test_an_images_tokens_see_its_later_tokens_but_no_further_back_than_the_window(kernels, assert_near, span_tokens):
    """Another layer of a model may shorten the spans, and a GPU gives short spans to its kernel for decodes."""
    heads = Heads(queries=2, kv=1, size=16, window=40, sees_whole_images=True)
    layer = AttentionLayer(kernels, heads, [LENGTH], bucket=max(CHUNKS), span_tokens=span_tokens)
    (sequence,) = layer.random_inputs()
    image_ends = torch.arange(LENGTH)
    for image in IMAGES:
        image_ends[image] = image.stop - 1
    layer.batch = replace(layer.batch, image_ends=torch.zeros_like(layer.batch.positions))
    layer.replay = kernels.record(layer.operations)

    outputs = []
    for inputs, ends in zip(sequence.split(CHUNKS), image_ends.split(CHUNKS), strict=True):
        layer.batch.image_ends[: len(ends)] = ends
        outputs.append(layer.step([], [(0, len(inputs))], inputs))
    assert_near(torch.cat(outputs), oracle.attention(sequence, heads, layer.rotation, images=IMAGES), torch.float16)
