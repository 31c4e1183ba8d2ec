"""What `quantization_config` may say."""

import pytest

from chairlift import StartError
from chairlift.engine.weights.checkpoint_formats import choose_reader
from tests.support.checkpoints import FP8_CONFIGS, FP8_TILE

INT8_SCHEME = {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}


def test_the_quantization_of_a_multimodal_model_may_be_given_at_either_level():
    quantized = {"quantization_config": FP8_CONFIGS["block"]}
    assert choose_reader(quantized).options == {"fp8_tile": FP8_TILE}
    assert choose_reader({"text_config": quantized}) == choose_reader(quantized)


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"bits": 4}, "quantization, of no name"),
        (FP8_CONFIGS["block"] | {"fmt": "e5m2"}, "e5m2"),
        (FP8_CONFIGS["block"] | {"weight_block_size": [0, 128]}, "not valid"),
        (FP8_CONFIGS["channel"] | {"config_groups": {"group_0": INT8_SCHEME}}, "int8 by channel"),
        (FP8_CONFIGS["channel"] | {"config_groups": {}}, "not valid"),
        ("fp8", "not valid"),
    ],
)
def test_a_quantization_that_cannot_be_read_is_refused_in_words(quantization, named):
    with pytest.raises(StartError, match=named):
        choose_reader({"quantization_config": quantization})
