"""Decodes an image file into what a person sees when they open it: upright, in RGB, and on white where transparent.

The format is recognised from the file's content, whatever its name or media type says. An animation gives its first
frame. Pillow releases the GIL while it decodes, so the functions here suit worker threads.
"""

import contextlib
import io
import itertools
import re
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from chairlift.engine.errors import first_line
from chairlift.engine.images.preprocessing import ImageSize
from chairlift.engine.protocol import ErrorCode

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 1 << 26  # 67 megapixels. Pillow takes 4 bytes for each pixel.
MAX_WEBP_PIXELS = 1 << 25  # Pillow decodes a WebP file into three copies, and holds the GIL while it makes them.
MAX_SIDE_PIXELS = 65_535  # This is also the longest side that JPEG and GIF can store.
MAX_JPEG_SCANS = 100  # Encoders write about 10. A scan of only 20 bytes can cost a pass over the whole image.
JPEG_SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
PIXEL_LIMIT_MESSAGE = f"an image may have {MAX_PIXELS:,} pixels, and {MAX_SIDE_PIXELS:,} on a side"
# For each EXIF orientation, the operation that makes the image upright.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
# Unsupported formats that people often send, so the error names them. Each pattern matches a file's start.
REFUSED_FORMATS = {
    "a PDF": rb"%PDF",
    "a HEIC or AVIF image": rb"....ftyp(hei|mif1|avi)",
    "a video": rb"....ftyp|\x1aE\xdf\xa3",
    "a TIFF image": rb"II\*\x00|MM\x00\*",
    "a BMP image": rb"BM",
    "an SVG image or a web page": rb"\s*<",
}

# Pillow warns about odd metadata and about large images. A client's files must not write to the server's console.
warnings.filterwarnings("ignore", module=r"PIL\.")


class BadImage(Exception):
    """The message continues a sentence that begins with the image's name, as in "image 2 is damaged"."""

    def __init__(self, problem: str, code: ErrorCode = "invalid_request") -> None:
        super().__init__(problem)
        self.code = code


def count_pixels(file: bytes) -> int:
    """Reads only the header. Raises BadImage if the format is not supported, or if the image is over a limit."""
    with open_image(file) as image:
        return image.width * image.height


def check_and_measure(file: bytes) -> ImageSize:
    """Decodes the whole file, to prove that it is not damaged. Returns the size of the upright image."""
    with open_image(file) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size, which still reads all its data.
        image.load()
        return ImageSize(height, width) if orientation_of(image) in SIDEWAYS_ORIENTATIONS else ImageSize(width, height)


def decode_rgb(file: bytes) -> Image.Image:
    with open_image(file) as image:
        image.load()
        transpose = TRANSPOSE_BY_ORIENTATION.get(orientation_of(image))
        rgb = as_rgb(image)
        if rgb is not image:
            image.close()  # This frees the original pixels before the image is turned, which makes another copy.
        return rgb if transpose is None else rgb.transpose(transpose)


@contextlib.contextmanager
def open_image(file: bytes) -> Iterator[Image.Image]:
    """Checks the limits, without decoding any pixel. Pillow's errors inside the `with` block become BadImage."""
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE_PIXELS:
            raise BadImage(f"has {image.width:,} x {image.height:,} pixels, but {PIXEL_LIMIT_MESSAGE}", "too_large")
        if image.format == "WEBP" and image.width * image.height > MAX_WEBP_PIXELS:
            raise BadImage(f"is a WebP image with more than {MAX_WEBP_PIXELS:,} pixels", "too_large")
        if image.format in ("JPEG", "MPO") and has_too_many_scans(file):
            raise BadImage(f"is a JPEG with more than {MAX_JPEG_SCANS} scans", "too_large")
        yield image
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"is too large: {PIXEL_LIMIT_MESSAGE}", "too_large") from None
    except UnidentifiedImageError:
        raise BadImage(f"{describe_unreadable(file)}. Send a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's parsers raise many kinds of error on damaged input.
        raise BadImage(f"is damaged: {first_line(error)}") from None


def has_too_many_scans(file: bytes) -> bool:
    return any(itertools.islice(JPEG_SCAN_HEADER.finditer(file), MAX_JPEG_SCANS, None))


def describe_unreadable(file: bytes) -> str:
    for name, pattern in REFUSED_FORMATS.items():
        if re.match(pattern, file[:64], re.DOTALL):
            return f"is {name}, which is not supported"
    return "is damaged, or is not an image" if file else "is empty"


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, where 1 is upright. Viewers show an image with damaged EXIF data as it is stored."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's EXIF parser raises many kinds of error.
        return 1


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":
        image = grey_in_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(rgba, mask=rgba)
    return canvas


def grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of 16-bit grey clips at 255, which would turn nearly every pixel white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent_value := image.info.get("transparency")) is not None:
        grey[values == transparent_value] = 255
    return Image.fromarray(grey)
