"""Vision towers in `mmproj` files, against transformers on the weights that the `gguf` package dequantizes."""

import re

import numpy
import pytest

from chairlift import StartError
from chairlift.engine.weights.checkpoint import read_checkpoint, with_mmproj
from tests.support.engines import LocalEngine
from tests.support.gguf_files import write_gguf
from tests.support.mmproj_files import PROCESSOR_KWARGS, convert_tower, write_text_model
from tests.support.vision_families import (
    TOLERANCE,
    ask,
    load_vision_reference,
    save_vision_model,
    three_images,
    vision_error,
)

SLOW_CASES = [
    *(("qwen3-vl-moe", "F16"), ("qwen3.5", "Q8_0"), ("gemma4-large", "Q8_0"), ("gemma4-small", "Q8_0")),
    *(("ministral3", "Q8_0"), ("mistral3", "BF16"), ("idefics3", "Q8_0")),
]


def error_of(name, folder, keys, tensors):
    mmproj = write_gguf(folder / "mmproj.gguf", keys, tensors)
    model = write_text_model(folder, folder / "model.gguf")
    engine = LocalEngine(model, mmproj=str(mmproj), dtype="float32", mm_processor_kwargs=PROCESSOR_KWARGS)
    prompt = three_images(name)
    (answer,) = ask(engine, prompt)
    return vision_error(load_vision_reference(folder), prompt, answer)


@pytest.mark.parametrize(
    ("name", "matrix_type"),
    [("qwen3-vl", "F32"), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
)
def test_each_familys_tower_matches_transformers(name, matrix_type, tmp_path):
    assert error_of(name, tmp_path, *convert_tower(save_vision_model(name, tmp_path), matrix_type)) < TOLERANCE


@pytest.mark.slow
def test_an_older_file_with_swapped_mlp_names_and_an_encoder_of_sound_matches_transformers(tmp_path):
    keys, tensors = convert_tower(save_vision_model("idefics3", tmp_path))
    swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors = {re.sub("ffn_[a-z]+", lambda old: swapped[old[0]], name): each for name, each in tensors.items()}
    tensors["a.blk.0.ffn_up.weight"] = tensors["mm.a.input_projection.weight"] = (numpy.ones(4, numpy.float32), "F32")
    assert error_of("idefics3", tmp_path, keys, tensors) < TOLERANCE


@pytest.fixture(scope="module")
def qwen3_vl(tmp_path_factory):
    """The model's checkpoint, and its tower's keys and tensors."""
    folder = save_vision_model("qwen3-vl", tmp_path_factory.mktemp("qwen3-vl"))
    return read_checkpoint(write_text_model(folder, folder / "model.gguf")), *convert_tower(folder)


@pytest.mark.parametrize(
    ("changes", "dropped_tensors", "message"),
    [
        ({"general.architecture": "llama"}, None, "not an mmproj file"),
        ({"clip.has_vision_encoder": False}, None, "no vision tower"),
        ({"clip.projector_type": "internvl"}, None, "projector type, internvl, is not supported"),
        ({"clip.vision.projection_dim": 128}, None, "for a model of hidden size 128, not 64"),
        ({"clip.vision.patch_size": None}, None, "Its metadata lacks 'patch_size'"),
        ({"clip.vision.patch_size": 0}, None, "Its metadata is not valid"),
        ({"clip.vision.block_count": "three"}, None, "Its metadata is not valid"),
        ({"clip.vision.block_count": 4}, None, "lacks the tensor v.blk.3"),
        ({"clip.use_gelu": None}, None, "quick_gelu"),
        ({"clip.projector_type": "idefics3", "clip.vision.projector.scale_factor": 2}, None, "the token <image>"),
        ({}, "deepstack", "for a Qwen3.5 model"),
        ({}, "mm.2", "lacks the tensor mm.2.weight"),
    ],
)
def test_a_file_that_does_not_fit_the_model_is_refused_with_the_reason(
    changes, dropped_tensors, message, qwen3_vl, tmp_path
):
    checkpoint, keys, tensors = qwen3_vl
    tensors = {name: each for name, each in tensors.items() if not (dropped_tensors and dropped_tensors in name)}
    with pytest.raises(StartError, match=f"mmproj.gguf cannot be used. .*{message}"):
        with_mmproj(checkpoint, write_gguf(tmp_path / "mmproj.gguf", keys | changes, tensors))
