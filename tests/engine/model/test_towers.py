"""Each family's vision tower, and what its decoder does differently for images, against transformers."""

import functools
from unittest import mock

import numpy
import pytest

from chairlift.engine.model import tower_layers
from chairlift.engine.runner import image_positions, tower_inputs
from chairlift.engine.weights import loader
from tests.support.checkpoints import round_to_fp8
from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt
from tests.support.vision_families import (
    THIN,
    TOLERANCE,
    VISION_MODELS,
    WIDE,
    ask,
    image_prompt,
    load_vision_reference,
    picture_file,
    save_vision_model,
    three_images,
    vision_error,
)

QUICK = ["qwen3-vl"]
MODELS = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in VISION_MODELS]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_vision_model(name, tmp_path_factory.mktemp(name)))


def error_of(folder, prompt, **settings):
    (answer,) = ask(LocalEngine(folder, **{"dtype": "float32", "max_num_batched_tokens": 50} | settings), prompt)
    return vision_error(load_vision_reference(folder), prompt, answer)


@pytest.mark.parametrize("name", MODELS)
def test_three_images_of_different_shapes_match_transformers(name, folder_of):
    assert error_of(folder_of(name), three_images(name)) < TOLERANCE


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOW_TRITON) for name in ("qwen3-vl", "gemma4-large", "gemma4-small", "mistral3")]
)
def test_the_triton_kernels_match_transformers(name, folder_of):
    # The interpreter is slow, and Gemma scales every image up. This shape gives Gemma the fewest tokens.
    prompt = image_prompt(name, [1, 2], picture_file(72, 4), [3], picture_file(4, 72), [7])
    engine = LocalEngine(folder_of(name), device=TRITON, max_num_seqs=2, max_num_batched_tokens=128)
    (answer,) = ask(engine, prompt, max_tokens=2)
    assert vision_error(load_vision_reference(folder_of(name)), prompt, answer) < TOLERANCE


@pytest.mark.slow
@pytest.mark.triton
def test_a_step_may_hold_only_the_towers_work_before_any_short_step_has_run(folder_of):
    """The second image does not fit in the first step's tokens. The tower's result does not matter here."""
    prompt = image_prompt("gemma4-large", [1, 2], picture_file(400, 4), [3], picture_file(4, 60), [7])
    engine = LocalEngine(folder_of("gemma4-large"), device=TRITON, max_num_seqs=2, max_num_batched_tokens=128)
    with mock.patch.object(engine.runner.tower, "run"):
        (answer,) = ask(engine, prompt, max_tokens=2)
    assert (answer.reason, len(answer.tokens)) == ("length", 2)


def replaced(owner, name, mistaken):
    """Plants a mistake. `mistaken` gets the right function, and then that function's arguments."""
    right = getattr(owner, name)
    return lambda monkeypatch: monkeypatch.setattr(owner, name, lambda *arguments: mistaken(right, *arguments))


SWAPPED_TOWER_AXES = replaced(tower_inputs, "rope_table", lambda right, spec, y, x: right(spec, x, y))
SWAPPED_LEARNED_AXES = replaced(
    tower_inputs, "position_terms", lambda right, spec, y, x, rows, columns: right(spec, x, y, columns, rows)
)
MISTAKES = {
    "M-RoPE swaps height and width": (
        "qwen3-vl", replaced(image_positions, "axis_of_pairs", lambda right, *arguments: -right(*arguments) % 3),
    ),
    "text after an image is one position off": (
        "qwen3.5", replaced(image_positions, "shift_after", lambda right, tile: right(tile) - 1),
    ),
    "DeepStack is left out": ("qwen3-vl", replaced(loader, "with_deep_stack", lambda right, config, tower: config)),
    "Qwen's tower swaps the axes of RoPE": ("qwen3-vl", SWAPPED_TOWER_AXES),
    "Qwen's tower swaps the axes of its table": ("qwen3-vl", SWAPPED_LEARNED_AXES),
    "SigLIP swaps the axes of its table": ("idefics3", SWAPPED_LEARNED_AXES),
    "Pixtral swaps the axes of RoPE": ("ministral3", SWAPPED_TOWER_AXES),
    "Gemma's tower rotates the wrong pairs": (
        "gemma4-small", replaced(tower_layers, "rotation_order", lambda right, spec: sorted(right(spec))),
    ),
    "Gemma's images are causal": (
        "gemma4-large",
        replaced(image_positions.ImageEnds, "_offsets", lambda right, *arguments: numpy.zeros_like(right(*arguments))),
    ),
    "Gemma's mask ends one token early": (
        "gemma4-large",
        replaced(image_positions.ImageEnds, "_offsets", lambda right, *arguments: (right(*arguments) - 1).clip(0)),
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_comparison_notices_a_mistake_in_positions_or_masks(mistake, folder_of, monkeypatch):
    name, plant = MISTAKES[mistake]
    plant(monkeypatch)
    assert error_of(folder_of(name), three_images(name)) > 2 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5", "gemma4-large"])
def test_an_answer_has_the_same_bits_in_a_crowd_with_drafts_and_from_the_cache(name, folder_of):
    prompt = three_images(name)
    (alone,) = ask(LocalEngine(folder_of(name), speculate=False), prompt)
    engine = LocalEngine(folder_of(name), speculate=True, max_num_seqs=4, max_num_batched_tokens=37)
    others = [image_prompt(name, random_prompt(3, 5), THIN, [7]), image_prompt(name, [9], WIDE, random_prompt(20, 6))]
    assert ask(engine, *others, prompt)[-1] == alone
    (again,) = ask(engine, prompt)
    assert again == alone
    assert again.cached_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-small"])
def test_a_tower_in_8_bits_stays_near_transformers(name, folder_of):
    assert 0 < error_of(folder_of(name), three_images(name), dtype="auto", quantize="int8") < 0.3


@pytest.mark.slow
def test_a_tower_that_is_stored_in_fp8_matches_transformers(tmp_path):
    reference = round_to_fp8(save_vision_model("ministral3", tmp_path), "tensor")
    prompt = three_images("ministral3")
    (answer,) = ask(LocalEngine(tmp_path, dtype="float32"), prompt)
    assert vision_error(reference, prompt, answer) < TOLERANCE
