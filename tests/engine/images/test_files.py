"""Pictures as people save them decode to what a viewer shows, and bad files are refused."""

import io
import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from chairlift.engine.images.files import MAX_JPEG_SCANS, BadImage, check_and_measure, count_pixels, decode_rgb
from tests.support.pictures import noise, png_of_rows, saved

pytestmark = pytest.mark.filterwarnings("ignore")  # pytest resets the filter that files.py installs.

# Four flat quarters, which every format and palette can hold. [32, 48, 3]
COLOURS = np.array([[(255, 0, 0), (0, 102, 0)], [(0, 0, 255), (51, 51, 51)]], np.uint8).repeat(16, 0).repeat(24, 1)
GREYS = np.array([[0, 85], [170, 255]], np.uint8).repeat(16, 0).repeat(24, 1)
PICTURE = Image.fromarray(COLOURS)
PALETTE = PICTURE.quantize(4)
RED_IS_WHITE = np.where((COLOURS == (255, 0, 0)).all(-1, keepdims=True), 255, COLOURS)
RED_IS_TRANSPARENT = Image.fromarray(np.dstack([COLOURS, 255 - COLOURS[..., 0] // 255 * 255]))
GREY_16 = Image.fromarray(GREYS.astype(np.uint16) * 257)
RGB_16_ROWS = [(row.astype(">u2") * 257).astype(">u2").tobytes() for row in COLOURS]
SHARP = {"quality": 98, "subsampling": 0}
SECOND_FRAME = {"save_all": True, "append_images": [noise(48, 32)]}
FILES = {
    "PNG": (saved(PICTURE), COLOURS),
    "JPEG": (saved(PICTURE, "JPEG", **SHARP), COLOURS),
    "progressive JPEG": (saved(PICTURE, "JPEG", progressive=True, **SHARP), COLOURS),
    "CMYK JPEG": (saved(PICTURE.convert("CMYK"), "JPEG", **SHARP), COLOURS),
    "a phone's JPEG with a depth map": (saved(PICTURE, "MPO", **SECOND_FRAME, **SHARP), COLOURS),
    "JPEG with a video appended": (saved(PICTURE, "JPEG", **SHARP) + b"\0\0\0\x18ftypmp42" * 99, COLOURS),
    "JPEG with damaged EXIF": (saved(PICTURE, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xff", **SHARP), COLOURS),
    "PNG with damaged EXIF": (saved(PICTURE, exif=b"Exif\0\0nonsense"), COLOURS),
    "WebP": (saved(PICTURE, "WEBP", lossless=True), COLOURS),
    "GIF": (saved(PICTURE, "GIF"), COLOURS),
    **{
        f"animated {format}": (saved(PICTURE, format, **SECOND_FRAME, lossless=True), COLOURS)
        for format in ("GIF", "WEBP", "PNG")
    },
    "palette": (saved(PALETTE), COLOURS),
    "transparent PNG": (saved(RED_IS_TRANSPARENT), RED_IS_WHITE),
    "transparent WebP": (saved(RED_IS_TRANSPARENT, "WEBP", lossless=True), RED_IS_WHITE),
    "transparent palette": (saved(PALETTE, transparency=PALETTE.getpixel((0, 0))), RED_IS_WHITE),
    "transparent GIF": (saved(PALETTE, "GIF", transparency=PALETTE.getpixel((0, 0))), RED_IS_WHITE),
    "one transparent colour": (saved(PICTURE, transparency=(255, 0, 0)), RED_IS_WHITE),
    "grey JPEG": (saved(Image.fromarray(GREYS), "JPEG", quality=98), GREYS),
    "black with alpha": (saved(Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS]))), GREYS),
    "1 bit": (saved(Image.fromarray(GREYS > 99)), 255 * (GREYS > 99)),
    "16-bit grey": (saved(GREY_16), GREYS),
    "16-bit grey with a transparent value": (saved(GREY_16, transparency=0), np.where(GREYS, GREYS, 255)),
    "16-bit colour": (png_of_rows(48, 32, RGB_16_ROWS, bits=16, colour_type=2), COLOURS),
    "one pixel": (saved(PICTURE.crop((0, 0, 1, 1)), "JPEG", **SHARP), COLOURS[:1, :1]),
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_a_file_decodes_to_what_a_viewer_shows(name):
    file, expected = FILES[name]
    image = decode_rgb(file)
    assert image.mode == "RGB"
    assert check_and_measure(file) == image.size == expected.shape[1::-1]
    assert np.abs(np.asarray(image, int) - np.atleast_3d(expected)).max() <= (
        3 if "JPEG" in name or "pixel" in name else 0
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_each_exif_orientation_is_made_upright(format):
    for orientation in range(10):  # 0 and 9 are not defined, but some cameras write them.
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        file = saved(PICTURE, format, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert check_and_measure(file) == upright.size == ((32, 48) if 5 <= orientation <= 8 else (48, 32))
        assert np.array_equal(decode_rgb(file), upright)


def test_every_value_and_alpha_is_blended_as_transformers_blends_it():
    value, alpha = np.indices((256, 256), np.uint8)
    image = Image.fromarray(np.dstack([value, value, value, alpha]))
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    assert np.array_equal(decode_rgb(saved(image)), on_white)


@pytest.mark.parametrize(("file", "words"), [
    (b"", "is empty"),
    (b"Hello", "is not an image"),
    (b"%PDF-1.7", "is a PDF"),
    (b"\0\0\0\x18ftypheic", "HEIC"),
    (b"\0\0\0\x18ftypisom", "is a video"),
    (b"<svg/>", "SVG"),
    (saved(PICTURE, "TIFF"), "TIFF"),
    (saved(PICTURE, "BMP"), "BMP"),
    *[(saved(noise(64, 64), format)[:1500], "is damaged") for format in ("PNG", "JPEG", "WEBP", "GIF")],
], ids=lambda value: value if isinstance(value, str) else "")  # fmt: skip
def test_a_file_that_cannot_be_read_is_refused_by_name(file, words):
    with pytest.raises(BadImage, match=words) as refusal:
        check_and_measure(file)
    assert refusal.value.code == "invalid_request"


@pytest.mark.parametrize("size", [(8193, 8192), (65_536, 1), (10_000, 10_000), (60_000, 60_000)])
def test_too_many_pixels_are_refused_from_the_header_alone(size):
    with pytest.raises(BadImage, match="67,108,864 pixels") as refusal:
        count_pixels(png_of_rows(*size, rows=[]))
    assert refusal.value.code == "too_large"


def test_a_webp_file_has_a_lower_limit_on_pixels():
    def file_of_size(width, height):
        file = saved(PICTURE, "WEBP", lossless=True)
        return file[:21] + ((width - 1) | (height - 1) << 14).to_bytes(4, "little") + file[25:]

    assert count_pixels(file_of_size(7680, 4320)) == 7680 * 4320
    with pytest.raises(BadImage, match="33,554,432 pixels"):
        count_pixels(file_of_size(8192, 4097))


def test_a_jpeg_that_repeats_its_last_scan_endlessly_is_refused_from_its_bytes():
    file = saved(PICTURE, "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadImage, match="scans"):
        count_pixels(file[:-2] + last_scan * MAX_JPEG_SCANS + file[-2:])


def test_a_mutated_file_is_refused_or_decodes_to_the_size_that_was_measured():
    """The tokenizer measures a file, and the executor decodes it later. The two must never disagree."""
    generator = random.Random(0)
    decoded = 0
    for file, _ in [*FILES.values()] * 30:
        mutated = bytearray(file)
        for _ in range(generator.randint(1, 3)):
            mutated[generator.randrange(len(file))] = generator.randrange(256)
        try:
            if count_pixels(bytes(mutated)) > 100_000:
                continue
            size = check_and_measure(bytes(mutated))
        except BadImage:
            continue
        assert decode_rgb(bytes(mutated)).size == size
        decoded += 1
    assert decoded > 100
