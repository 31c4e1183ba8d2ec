"""Image files for tests, and the forms in which clients send them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def noise(width, height, seed=0, channels=3):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)
    return Image.fromarray(pixels)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def as_base64(file):
    return base64.b64encode(file).decode()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{as_base64(file)}"


def image_part(file):
    """A content part in the form of chat completions."""
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of_rows(width, height, rows, bits=8, colour_type=6):
    """A PNG written without Pillow. `rows` yields each row's bytes, and may stop early. Colour type 6 is RGBA."""
    compressor = zlib.compressobj(1)
    data = b"".join(compressor.compress(b"\0" + row) for row in rows) + compressor.flush()
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", data) + png_chunk(b"IEND", b"")
