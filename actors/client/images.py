"""Lets a Python program put an image into a message as bytes, a Path or a PIL image. It is sent as encoded bytes."""

import asyncio
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_MESSAGE_BYTES

PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")  # Pillow's modes that a PNG file can hold.
AnyPrompt = TypeVar("AnyPrompt")


async def with_encoded_images(prompt: AnyPrompt) -> AnyPrompt:
    """The prompt, with each image as a content part of encoded bytes, such as a PNG. A thread reads or encodes them."""
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    messages = cast(list[Any], prompt) if is_chat else []
    if not any(image_in(part) is not None for message in messages for part in parts_of(message)):
        return prompt
    return cast(
        AnyPrompt, await asyncio.to_thread(lambda: [message_with_encoded_images(message) for message in messages])
    )


def parts_of(message: Any) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple) else [content]


def image_in(part: Any) -> Any:
    """The image that a part is, or that it holds in transformers' form {"type": "image", "image": ...}, or None."""
    value = part.get("image") if isinstance(part, Mapping) else part
    is_pil_image = hasattr(value, "getexif")  # `isinstance` would need Pillow to be imported in every program.
    return value if is_pil_image or isinstance(value, bytes | bytearray | memoryview | os.PathLike) else None


def message_with_encoded_images(message: Any) -> Any:
    parts = parts_of(message)
    images = [image_in(part) for part in parts]
    if all(image is None for image in images):
        return message
    content = [
        part if image is None else {"type": "image", "image": encoded_image(image)}
        for part, image in zip(parts, images, strict=True)
    ]
    return {**message, "content": content}


def encoded_image(image: Any) -> bytes:
    try:
        if isinstance(image, os.PathLike):
            with Path(image).expanduser().open("rb") as file:
                return file.read(MAX_MESSAGE_BYTES)  # A request with this much is too large to be sent anyway.
        return as_png(image) if hasattr(image, "getexif") else bytes(image)
    except (OSError, ValueError) as error:
        raise RequestError.invalid("prompt", f"an image cannot be read: {error}") from None


def as_png(image: Any) -> bytes:
    """PNG keeps every pixel. The EXIF data goes along, since it may say that the image must be rotated."""
    storable = image if image.mode in PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    storable.save(file, "PNG", compress_level=1, exif=image.getexif(), icc_profile=None)
    return file.getvalue()
