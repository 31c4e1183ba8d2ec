"""Prompts with images, through the real scheduler and runner."""

import json
import shutil

import pytest
from msgspec.structs import replace

from chairlift.engine.runner import tower_runner
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.safetensors_check import check_safetensors, without_absent_tower
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt
from tests.support.pictures import noise, saved
from tests.support.vision import IMAGE, TOWER, image_error, image_prompt, load_image_reference, save_idefics3

WIDE = saved(noise(90, 40))  # Two tiles and an overview.
OTHER_WIDE = saved(noise(90, 40, seed=1))
SQUARE = saved(noise(70, 70))  # Four tiles and an overview.
TOLERANCE = 0.005
NO_PLACEHOLDERS = {"logit_bias": {IMAGE: -100}}  # transformers would take a generated placeholder for an image.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_idefics3(tmp_path_factory.mktemp("idefics3"))


def ask(engine, *prompts, **options):
    return engine.finish(
        *[engine.add(each.tokens, images=each.images, **NO_PLACEHOLDERS | options) for each in prompts]
    )


def error_of(model, prompt, answer):
    return image_error(load_image_reference(model), prompt.tokens, prompt.pixel_values, answer.tokens, answer.logprobs)


@pytest.fixture(scope="module")
def prompt():
    return image_prompt(random_prompt(5), WIDE, random_prompt(40), SQUARE, [7])


def test_a_prompt_with_two_images_matches_transformers_and_misplaced_tiles_do_not(model, prompt):
    engine = LocalEngine(model, dtype="float32", max_num_batched_tokens=100)
    first, second = prompt.images
    late_tiles = [replace(tile, start=tile.start + 1) for tile in second.tiles]
    misplaced = prompt._replace(images=[first, replace(second, tiles=late_tiles)])
    right, wrong = ask(engine, prompt, misplaced, max_tokens=4)
    assert error_of(model, prompt, right) < TOLERANCE < error_of(model, prompt, wrong) / 5


def test_an_answer_has_the_same_bits_however_the_tower_is_cut_and_whatever_is_cached(model, prompt, monkeypatch):
    engine = LocalEngine(model, threads=1, speculate=False)
    (alone,) = ask(engine, prompt, max_tokens=20)
    pieces = len(engine.tower_pieces)
    (cached,) = ask(engine, prompt, max_tokens=20)
    assert cached == alone
    assert cached.cached_tokens > 500
    assert len(engine.tower_pieces) == pieces  # The last tile is partly outside the cached blocks, and is reused.

    monkeypatch.setattr(tower_runner, "MAX_PASS_PATCHES", 44)
    monkeypatch.setattr(tower_runner, "EMBEDDING_CACHE_BYTES", 0)
    engine = LocalEngine(model, threads=2, target_gap_ms=50, max_num_batched_tokens=37, kv_cache_tokens=800)
    engine.seconds_per_multiply_add = 1e-8
    streams = [engine.add(random_prompt(3, seed), max_tokens=400) for seed in range(2)]
    crowded, _ = ask(engine, prompt, image_prompt([1], OTHER_WIDE, [2]), max_tokens=20)
    assert crowded == alone
    assert len(engine.tower_pieces) > 2 * pieces
    assert "request_preempted" in engine.events
    assert engine.drafted
    assert all(len(engine.answers[stream].tokens) == 400 for stream in streams)


def test_two_images_with_the_same_placeholders_share_only_the_text_before_them(model):
    engine = LocalEngine(model, dtype="float32")
    one, other = (image_prompt(random_prompt(40), file, random_prompt(40)) for file in (WIDE, OTHER_WIDE))
    ask(engine, one)
    (answer,) = ask(engine, other)
    assert answer.cached_tokens == 32
    assert error_of(model, other, answer) < TOLERANCE


@pytest.mark.slow
def test_a_quantized_tower_with_smolvlm2s_names_and_odd_sizes_stays_close(tmp_path):
    model = save_idefics3(tmp_path, "smolvlm", TOWER | {"hidden_size": 144, "intermediate_size": 208})
    prompt = image_prompt([1, 2], WIDE, [7])
    engine = LocalEngine(model, quantize="int8")
    (answer,) = ask(engine, prompt)
    assert engine.runner.tower._tower.layers[0].up.linears[0].format.bits == 8
    assert error_of(model, prompt, answer) < 0.15


@pytest.mark.parametrize("device", [pytest.param(TRITON, marks=SLOW_TRITON)])
def test_the_triton_kernels_match_transformers(tmp_path, device):
    tower = TOWER | {"num_hidden_layers": 2, "image_size": 12}
    model = save_idefics3(tmp_path, tower=tower)
    prompt = image_prompt([1, 2], WIDE, [7], tower=tower)
    engine = LocalEngine(model, device=device, max_num_seqs=2, max_num_batched_tokens=12)
    (answer,) = ask(engine, prompt, max_tokens=2)
    assert error_of(model, prompt, answer) < TOLERANCE


def test_a_model_whose_tower_is_unsupported_or_absent_still_serves_text(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    edit_tensors(copy, lambda old: {name: old[name] for name in old if "text_model" in name or "lm_head" in name})
    checkpoint = read_checkpoint(copy)
    check_safetensors(checkpoint)
    assert "none of the tower's tensors" in without_absent_tower(checkpoint).unused_tower_reason

    vision_config = json.loads((copy / "config.json").read_text())["vision_config"]
    edit_json(copy / "config.json", vision_config=vision_config | {"hidden_act": "relu"})
    checkpoint = read_checkpoint(copy)
    assert checkpoint.tower is checkpoint.preprocessing is None
    assert "relu" in checkpoint.unused_tower_reason
