"""The towers of Qwen3-VL, Qwen3.5, Gemma 4 and Mistral 3, and what their decoders do differently for images."""

import functools

import pytest

from tests.support.engines import LocalEngine, random_prompt
from tests.support.vision_families import (
    IMAGE,
    VISION_MODELS,
    image_prompt,
    load_vision_reference,
    picture_file,
    save_vision_model,
    vision_error,
)

WIDE = picture_file(100, 41)
TALL = picture_file(30, 77)
THIN = picture_file(70, 8)  # One row of tokens, in the families that keep an image's size.
NO_PLACEHOLDER = {"logit_bias": {IMAGE: -100}}  # transformers would take a generated one for a part of an image.
TOLERANCE = 0.02
QUICK = ["qwen3-vl"]
MODELS = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in VISION_MODELS]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_vision_model(name, tmp_path_factory.mktemp(name)))


def three_images(name):
    return image_prompt(name, random_prompt(5), WIDE, random_prompt(30, 1), TALL, THIN, random_prompt(9, 2))


def ask(engine, *prompts, **options):
    return engine.finish(*[engine.add(each.tokens, images=each.images, **NO_PLACEHOLDER | options) for each in prompts])


def error_of(folder, prompt, answer):
    return vision_error(load_vision_reference(folder), prompt, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("name", MODELS)
def test_three_images_of_different_shapes_match_transformers(name, folder_of):
    prompt = three_images(name)
    (answer,) = ask(LocalEngine(folder_of(name), dtype="float32", max_num_batched_tokens=50), prompt)
    assert error_of(folder_of(name), prompt, answer) < TOLERANCE
