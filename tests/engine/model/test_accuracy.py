"""What rounding costs on published weights. The text is Python's language reference, from the standard library."""

from pydoc_data.topics import topics

import pytest
import torch

from chairlift.actors.runtime.downloads import find_model
from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.accuracy import chunks_of, mean_error, ours, perplexity, theirs

pytestmark = pytest.mark.slow
PROCESSORS = ["host", "znver3", "znver5"]  # The last two have between them every arithmetic that there is.


@pytest.fixture(scope="module")
def folder():
    return find_model(DEFAULT_MODEL, None)


@pytest.fixture(scope="module")
def chunks(folder):
    return chunks_of(folder, " ".join((topics["objects"] + topics["execmodel"] + topics["import"]).split()), 3)


@pytest.fixture(scope="module")
def exact(folder, chunks):
    return theirs(folder, chunks, torch.float32)


@pytest.fixture(scope="module")
def bfloat16_error(folder, chunks, exact):
    return mean_error(theirs(folder, chunks, torch.bfloat16), exact)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_16_bit_products_err_at_most_half_as_much_as_transformers(folder, chunks, exact, bfloat16_error, processor):
    assert mean_error(ours(folder, chunks, processor), exact) <= bfloat16_error / 2


@pytest.mark.parametrize("processor", PROCESSORS)
def test_int8_keeps_the_perplexity_within_one_percent(folder, chunks, exact, processor):
    assert perplexity(ours(folder, chunks, processor, quantize="int8")) <= 1.01 * perplexity(exact)
