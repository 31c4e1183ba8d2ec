"""Checks a chat's images, and puts their placeholder tokens into its prompt.

An image travels through the engine as the file that the client sent. It is decoded here once, to refuse a damaged file
before the request is accepted, and only its size is kept. The executor decodes it again if it needs the pixels.
"""

import contextlib
import functools
import hashlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import PIL

from chairlift.engine.disk_cache.image_sizes import StoredImageSizes
from chairlift.engine.disk_cache.location import CacheLocation
from chairlift.engine.encoded import PromptImage, Tile
from chairlift.engine.errors import RequestError
from chairlift.engine.images.files import BadImage, check_and_measure, count_pixels
from chairlift.engine.images.preprocessing import ImageSize, Preprocessing
from chairlift.engine.images.sources import Download, read_source
from chairlift.engine.lru_cache import LruCache
from chairlift.engine.protocol import MAX_MESSAGE_BYTES
from chairlift.engine.text.chat.image_marks import MARK
from chairlift.engine.text.chat.messages import ImagePart
from chairlift.engine.text.limits import too_large

MAX_REQUEST_PIXELS = 1 << 30  # In all of a request's images together. This bounds the time that decoding them takes.
MAX_DOWNLOAD_SECONDS = 30.0  # For all of a request's URLs together.
LARGE_IMAGE_PIXELS = 1 << 24  # Only one image above this size is decoded at a time, to bound the memory.
SIZE_CACHE_BYTES = 16 << 20  # About 16,000 images.

EncodeText = Callable[[str], Sequence[int]]


class ImageFile(NamedTuple):
    name: str  # How an error names the image.
    file: bytes
    pixels: int


class ImagePlacer:
    """Several threads may use one placer at once."""

    def __init__(
        self,
        preprocessing: Preprocessing,
        added_tokens: Mapping[str, int],
        max_images: int,
        download: Download,
        disk: CacheLocation | None,
    ) -> None:
        self._stored_sizes = StoredImageSizes(disk) if disk else None
        self._preprocessing = preprocessing
        self._added_tokens = added_tokens
        self._max_images = max_images
        self._download = download
        # Other settings give the same file other pixels, so the settings are hashed into the prefix cache's keys too.
        self._digest_prefix = msgspec.msgpack.encode((preprocessing, PIL.__version__))
        self._sizes: LruCache[ImageSize] = LruCache(SIZE_CACHE_BYTES, size_of=lambda size: 0)
        self._large_image_lock = threading.Lock()

    def read_files(self, parts: Sequence[ImagePart]) -> list[ImageFile]:
        """Gets the images' files, and checks every limit from their headers, so before any image is decoded."""
        for token in (self._preprocessing.image_token, *self._preprocessing.framing_tokens):
            if token not in self._added_tokens:
                raise RequestError.invalid("prompt", f"only text is supported, as the tokenizer has no token {token}")
        if len(parts) > self._max_images:
            limit = f"the limit is {self._max_images:,} (--limit-mm-per-prompt)"
            raise too_large("prompt", f"it has {len(parts):,} images, and {limit}")
        deadline = time.monotonic() + MAX_DOWNLOAD_SECONDS
        files: list[ImageFile] = []
        bytes_left = MAX_MESSAGE_BYTES

        def download(url: str) -> bytes:
            return self._download(url, bytes_left, deadline - time.monotonic())

        for part in parts:
            with naming_image(part.name):
                file = read_source(part.source, download)
                files.append(ImageFile(part.name, file, count_pixels(file)))
            bytes_left -= len(file)
        if bytes_left < 0:
            raise too_large("prompt", f"together its images are over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        if (pixels := sum(each.pixels for each in files)) > MAX_REQUEST_PIXELS:
            raise too_large("prompt", f"its images have {pixels:,} pixels, and the limit is {MAX_REQUEST_PIXELS:,}")
        return files

    def place(
        self, text: str, files: list[ImageFile], encode: EncodeText, max_tokens: int, scope: tuple[str, str]
    ) -> tuple[list[int], list[PromptImage]]:
        """The token ids and the images of a rendered chat, in which a numbered marker word stands for each of `files`.

        `scope` is the API key and the cache salt. Sizes are cached by scope, so timing cannot reveal others' images.
        """
        first_text, *others = MARK.split(text)
        indexes = [int(index) for index in others[::2]]
        if sorted(indexes) != list(range(len(files))):
            raise RequestError.invalid("prompt", "the chat template would drop or repeat one of its images")
        ids = list(encode(first_text))
        images = []
        for index, text_after in zip(indexes, others[1::2], strict=True):
            if len(ids) >= max_tokens:
                raise RequestError.too_long(f"its first {len(ids)} tokens", max_tokens)
            image = files[index]
            digest = hashlib.sha256(self._digest_prefix + hashlib.sha256(image.file).digest()).digest()
            with naming_image(image.name):
                size = self._size_of(image, cache_key=(scope, digest))
            start = len(ids)
            ids += encode(self._preprocessing.placeholders(size))
            images.append(PromptImage(digest, image.file, self._find_tiles(ids, start, size)))
            ids += encode(text_after)
        return ids, images

    def _size_of(self, image: ImageFile, cache_key: Hashable) -> ImageSize:
        """Decodes the image, unless its size is cached in memory or on disk."""
        measure: Callable[[], ImageSize] = functools.partial(self._decode, image)
        if self._stored_sizes:
            measure = functools.partial(self._stored_sizes.get, cache_key, measure)
        return self._sizes.get(cache_key, measure)

    def _decode(self, image: ImageFile) -> ImageSize:
        with self._large_image_lock if image.pixels > LARGE_IMAGE_PIXELS else contextlib.nullcontext():
            return check_and_measure(image.file)

    def _find_tiles(self, ids: list[int], start: int, size: ImageSize) -> list[Tile]:
        """The tiles (separately encoded rectangles) of the image at `ids[start]`. Text tokens may precede each tile."""
        placeholder = self._added_tokens[self._preprocessing.image_token]
        tiles: list[Tile] = []
        for columns, rows in self._preprocessing.token_grids(size):
            tile_start = ids.index(placeholder, tiles[-1].end if tiles else start)
            tiles.append(Tile(tile_start, rows, columns, columns + self._preprocessing.tokens_between_rows))
        return tiles


@contextlib.contextmanager
def naming_image(name: str) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise RequestError.invalid("prompt", f"{name} {error}", error.code) from None
