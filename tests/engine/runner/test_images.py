"""Prompts with images, through the real scheduler and runner."""

import pytest

from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt
from tests.support.pictures import noise, saved
from tests.support.vision import IMAGE, image_error, image_prompt, load_image_reference, save_idefics3

WIDE = saved(noise(90, 40))  # Two tiles and an overview.
OTHER_WIDE = saved(noise(90, 40, seed=1))
SQUARE = saved(noise(70, 70))  # Four tiles and an overview.
GREEDY = {"logit_bias": {IMAGE: -100}}  # transformers would take a generated placeholder for a part of an image.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_idefics3(tmp_path_factory.mktemp("idefics3"))


def ask(engine, *prompts, **options):
    return engine.finish(*[engine.add(each.tokens, images=each.images, **GREEDY | options) for each in prompts])


def error_of(model, prompt, answer):
    return image_error(load_image_reference(model), prompt.tokens, prompt.pixel_values, answer.tokens, answer.logprobs)


def test_a_prompt_with_two_images_matches_transformers(model):
    prompt = image_prompt(random_prompt(5), WIDE, random_prompt(40), SQUARE, [7])
    (answer,) = ask(LocalEngine(model, dtype="float32", max_num_batched_tokens=100), prompt)
    assert error_of(model, prompt, answer) < 0.01


@pytest.mark.parametrize("device", [pytest.param(TRITON, marks=SLOW_TRITON)])
def test_the_triton_kernels_match_transformers(model, device):
    prompt = image_prompt([1, 2], WIDE, [7])
    (answer,) = ask(LocalEngine(model, device=device, max_num_batched_tokens=256), prompt, max_tokens=2)
    assert error_of(model, prompt, answer) < 0.01
