from dataclasses import replace

import torch

from chairlift.kernels.interface import Heads
from tests.support import oracle
from tests.support.steps import AttentionLayer

HEADS = Heads(queries=2, kv=1, size=16)
LENGTH = 36  # The sequence reaches into a second block.
POSITIONS_PER_SCALE = 10


def test_rope_and_query_scales_follow_the_rope_positions_while_cache_slots_follow_the_index(kernels, assert_near):
    """The last token runs in a batch of only decodes, where the GPU fuses RoPE into attention."""
    layer = AttentionLayer(kernels, HEADS, [LENGTH], bucket=LENGTH)
    (sequence,) = layer.random_inputs()
    rope_positions = torch.randint(LENGTH, (LENGTH,))  # Some repeat, as they do within an image.
    scales = torch.linspace(0.5, 1.5, 4)
    where = kernels.device.where
    rotation = layer.rotation
    layer.rotation = replace(rotation, query_scales=scales.to(where), positions_per_scale=POSITIONS_PER_SCALE)

    def step(tokens, decodes, chunks):
        own_positions = rope_positions[tokens].to(where, torch.int32)
        layer.batch = replace(layer.batch, rope_positions=own_positions, has_prompts=bool(chunks))
        layer.replay = kernels.record(layer.operations)
        return layer.step(decodes, chunks, sequence[tokens])

    actual = torch.cat([step(slice(LENGTH - 1), [], [(0, LENGTH - 1)]), step(slice(LENGTH - 1, None), [0], [])])
    scaled = sequence.double()
    scaled[:, : HEADS.queries * HEADS.size] *= scales[rope_positions // POSITIONS_PER_SCALE, None]
    expected = oracle.attention(scaled, HEADS, replace(rotation, table=rotation.table.cpu()[rope_positions]))
    assert_near(actual, expected, torch.float16)
