"""Cuts an image file into the tiles of pixels that the vision tower encodes."""

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.images.files import decode_rgb
from chairlift.engine.images.preprocessing import ImageSize, Preprocessing


def decode_tiles(preprocessing: Preprocessing, file: bytes) -> list[NDArray[np.uint8]]:
    """Each tile as [height, width, 3], in the prompt's order. This can take a second, so call it on a thread."""
    image = decode_rgb(file)
    original = ImageSize(*image.size)
    for size in preprocessing.resizes(original):
        image = image.resize(size, preprocessing.resample)
    tiles = [image.crop(box) for box in preprocessing.crops(original)]
    if overview_size := preprocessing.overview_size(original):
        tiles.append(image.resize(overview_size, preprocessing.resample))
    return [np.asarray(tile) for tile in tiles]
