"""Gets an image's file from what a request gives for it: the bytes themselves, a data URL, or a web address."""

import base64
import binascii
import re
import string
from collections.abc import Callable

from chairlift.engine.images.files import BadImage

# Takes an http or https URL, the most bytes to accept, and the most seconds to take. Raises BadImage.
Download = Callable[[str, int, float], bytes]

DATA_URL_START = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
WEB_ADDRESS_START = re.compile(r"https?://", re.IGNORECASE)
SEND_BASE64_ADVICE = "Send the file in base64, as data:image/png;base64,..."
BASE64_PIECE_CHARACTERS = 1 << 20
URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
SKIPPED_IN_BASE64 = f"{string.whitespace}=".encode()


def refuse_download(url: str, max_bytes: int, seconds: float) -> bytes:
    raise BadImage(
        f"is a web address, and this server fetches none without --allowed-media-domains. {SEND_BASE64_ADVICE}"
    )


def read_source(source: object, download: Callable[[str], bytes]) -> bytes:
    """A path or a `file:` URL is always refused, because a client must not be able to read the server's files."""
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str) or not source:
        raise BadImage(f"has no data, and this server stores no files. {SEND_BASE64_ADVICE}")
    if start := DATA_URL_START.match(source):  # The media type is not read, because clients often get it wrong.
        return decode_base64(source, start.end())
    if WEB_ADDRESS_START.match(source):
        return download(source)
    raise BadImage(f"is not a base64 data URL, and this server reads no files. {SEND_BASE64_ADVICE}")


def decode_base64(text: str, start: int) -> bytes:
    """Accepts line breaks, the URL-safe alphabet and missing padding.

    The decoder holds the GIL, so the text is decoded in pieces, between which other threads can run.
    """
    pieces = []
    undecoded = b""
    try:
        for position in range(start, len(text), BASE64_PIECE_CHARACTERS):
            piece = text[position : position + BASE64_PIECE_CHARACTERS].encode()
            undecoded += piece.translate(URL_SAFE_TO_STANDARD, SKIPPED_IN_BASE64)
            decodable_length = len(undecoded) // 4 * 4  # Four characters give three bytes.
            pieces.append(base64.b64decode(undecoded[:decodable_length], validate=True))
            undecoded = undecoded[decodable_length:]
        pieces.append(base64.b64decode(undecoded + b"=" * (-len(undecoded) % 4), validate=True))
    except binascii.Error:
        raise BadImage("is not valid base64") from None
    return b"".join(pieces)
