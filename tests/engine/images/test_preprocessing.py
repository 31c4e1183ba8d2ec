"""Resizing, tiling and placeholders, against transformers' PIL processors."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from chairlift.engine.images.preprocessing import ImageSize, read_preprocessing
from chairlift.engine.images.tiles import decode_tiles
from tests.support.pictures import noise, saved

PATCH = 4
MERGE = 2


def preprocessing_for(family, processor_json):
    tower = SimpleNamespace(family=family, patch_size=PATCH, merge_size=MERGE)
    return read_preprocessing(tower, {"vision_config": {"image_size": 32}}, processor_json)


def random_sizes(count):
    generator = random.Random(0)
    some = [(round(2 ** generator.uniform(2, 8.5)), round(2 ** generator.uniform(2, 8.5))) for _ in range(count)]
    return [(1, 1), (32, 32), (12, 20), (5, 900), (700, 6), *some]


def normalised_tiles(preprocessing, image):
    """Each tile as the tower's input, [3, height, width]."""
    tiles = decode_tiles(preprocessing, saved(image, compress_level=0))
    grids = preprocessing.token_grids(ImageSize(*image.size))
    assert [tile.shape for tile in tiles] == [(8 * rows, 8 * columns, 3) for columns, rows in grids]
    assert max(tile[..., 0].size for tile in tiles) <= preprocessing.max_tile_patches * PATCH**2
    return [((tile / 255 - preprocessing.mean) / preprocessing.std).transpose(2, 0, 1) for tile in tiles]


def assert_same_pixels(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-5)  # One step of a byte is 4e-3 or more.


@pytest.mark.parametrize("options", [{}, {"size": {"longest_edge": 75}}, {"do_image_splitting": False}], ids=str)
def test_smolvlms_tiles_and_placeholders_match_its_processor(options):
    processor = Idefics3ImageProcessorPil(
        **{"size": {"longest_edge": 128}} | options, max_image_size={"longest_edge": 32}
    )
    ours = preprocessing_for("idefics3", processor.to_dict())
    for size in random_sizes(25):
        image = noise(*size)
        theirs = processor(image, return_row_col_info=True)
        assert_same_pixels(normalised_tiles(ours, image), theirs["pixel_values"][0])
        tokens = ["<fake_token_around_image>", "<image>", "<global-img>"]
        text = get_image_prompt_string(theirs["rows"][0][0], theirs["cols"][0][0], 16, *tokens)
        assert ours.placeholders(ImageSize(*size)) == text


@pytest.mark.parametrize(
    "limits", [{"size": {"shortest_edge": 256, "longest_edge": 4096}}, {"min_pixels": 999, "max_pixels": 1000}], ids=str
)
def test_qwens_resizing_matches_its_processor(limits):
    processor = Qwen2VLImageProcessorPil(patch_size=PATCH, merge_size=MERGE, temporal_patch_size=1, **limits)
    ours = preprocessing_for("qwen3_vl", processor.to_dict() | limits)
    for size in random_sizes(40):
        image = noise(*size)
        theirs = processor(image)
        (tile,) = normalised_tiles(ours, image)
        patches, rows, columns = processor.patchify(tile, PATCH, MERGE, temporal_patch_size=1)
        assert theirs["image_grid_thw"].tolist() == [[1, rows, columns]]
        assert_same_pixels(patches, theirs["pixel_values"])
        assert ours.placeholders(ImageSize(*size)) == "<|image_pad|>" * (rows * columns // MERGE**2)


def test_gemmas_resizing_matches_its_processor():
    processor = Gemma4ImageProcessorPil(patch_size=PATCH, pooling_kernel_size=MERGE, max_soft_tokens=70)
    ours = preprocessing_for("gemma4", processor.to_dict())
    for size in random_sizes(40):
        image = noise(*size)
        theirs = processor(image)
        (tile,) = normalised_tiles(ours, image)
        patches = tile.reshape(3, tile.shape[1] // PATCH, PATCH, -1, PATCH).transpose(1, 3, 2, 4, 0)
        (tokens,) = theirs["num_soft_tokens_per_image"]
        tower_input = 2 * theirs["pixel_values"][0][: tokens * MERGE**2] - 1  # The first step of Gemma's tower.
        assert_same_pixels(patches.reshape(-1, 3 * PATCH**2), tower_input)
        assert ours.placeholders(ImageSize(*size)) == f"<|image>{'<|image|>' * tokens}<image|>"


def test_pixtrals_resizing_matches_its_processor():
    processor = PixtralImageProcessorPil(patch_size=PATCH, size={"longest_edge": 190})
    ours = preprocessing_for("pixtral", processor.to_dict())
    for size in random_sizes(40):
        image = noise(*size)
        theirs = processor(image, patch_size=PATCH * MERGE)  # PixtralProcessor passes this size.
        assert_same_pixels(normalised_tiles(ours, image), theirs["pixel_values"])
    assert ours.placeholders(ImageSize(17, 9)) == "[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]"


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma4", "pixtral"])
def test_every_legal_size_gives_tiles_that_fit_the_tower(family):
    """transformers refuses some of these sizes, or scales a side to nothing."""
    preprocessing = preprocessing_for(family, {})
    generator = random.Random(0)
    sides = [1, 2, 65_535, *(round(2 ** generator.uniform(0, 16)) for _ in range(30))]
    for size in (ImageSize(width, height) for width in sides for height in sides):
        tokens = [columns * rows for columns, rows in preprocessing.token_grids(size)]
        assert 0 < min(tokens) <= max(tokens) <= preprocessing.max_tile_patches // MERGE**2
        assert preprocessing.placeholders(size).count(preprocessing.image_token) == sum(tokens)
