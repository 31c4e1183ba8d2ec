"""Carries a chat's images through its template, as marks in the text.

A mark is a random word with the image's index. It takes the image part's place in a message, so everything that
rewrites a conversation moves the image along with its text. The word is random so that no client can write it.
The template, too, is changed to write a mark in place of the model's own placeholder token. So a client's text that
merely spells that token never stands for an image.
"""

import contextlib
import re
import secrets
from collections.abc import Callable
from typing import Any

from chairlift.engine.errors import RequestError
from chairlift.engine.images.preprocessing import Preprocessing
from chairlift.engine.text.chat.traits import FIRST_PROBE_TEXT, ROLES, Message, conversation_with

MARK_WORD = f"Image{secrets.token_hex(16)}"
UNNUMBERED_MARK = f"{MARK_WORD}Next"  # What the changed template writes for an image part.
MARK = re.compile(rf"{MARK_WORD}No(\d+)x")  # Splitting a text with this pattern gives texts and indexes in turn.
RenderMessages = Callable[[list[Message]], str]


def mark_of(index: int) -> str:
    return f"{MARK_WORD}No{index}x"


def source_with_marks(source: str, preprocessing: Preprocessing) -> str:
    """The source of a template, changed to write `UNNUMBERED_MARK` wherever it wrote the placeholder token."""
    return source.replace(preprocessing.image_token, UNNUMBERED_MARK)


class ImageRenderer:
    """Renders messages whose text holds marks. In the result, each image's mark stands where its tokens belong.

    If the template renders image parts for a message's role, it gets image parts, as it would from transformers.
    Most templates do not for a tool's result or a system message. The mark then stays in the message's text.
    """

    def __init__(self, preprocessing: Preprocessing, render_probe: RenderMessages) -> None:
        """`render_probe` renders small test conversations, to learn what the template supports."""
        # For `MARK.sub`: the mark, inside whatever tokens the template would have put around an image.
        self._mark_replacement = preprocessing.template_form.format(r"\g<0>")
        self._roles_with_image_parts = {role for role in ROLES if renders_image_part(render_probe, role)}

    def render(self, messages: list[Message], render_messages: RenderMessages) -> str:
        part_indexes: list[int] = []  # The indexes of the images that the template gets as parts, in order.
        text = render_messages([self._for_template(message, part_indexes) for message in messages])
        first, *after_marks = text.split(UNNUMBERED_MARK)
        if len(after_marks) != len(part_indexes):
            raise RequestError(f"it renders {len(after_marks)} of {len(part_indexes)} images")
        return first + "".join(mark_of(index) + after for index, after in zip(part_indexes, after_marks, strict=True))

    def _for_template(self, message: Message, part_indexes: list[int]) -> Message:
        content = message["content"] or ""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not any(MARK_WORD in part.get("text", "") for part in parts):
            return message
        if message["role"] in self._roles_with_image_parts:
            return message | {"content": [each for part in parts for each in split_at_marks(part, part_indexes)]}
        if isinstance(content, str):
            return message | {"content": MARK.sub(self._mark_replacement, content)}
        return message | {"content": [self._with_marks_in_text(part) for part in parts]}

    def _with_marks_in_text(self, part: dict[str, Any]) -> dict[str, Any]:
        return part | {"text": MARK.sub(self._mark_replacement, part["text"])} if "text" in part else part


def split_at_marks(part: dict[str, Any], part_indexes: list[int]) -> list[dict[str, Any]]:
    """The text parts and image parts that a text part with marks stands for. Appends to `part_indexes`."""
    first, *others = MARK.split(part.get("text", ""))
    if not others:
        return [part]
    parts = [{"type": "text", "text": first}]
    for index, text in zip(others[::2], others[1::2], strict=True):
        part_indexes.append(int(index))
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [each for each in parts if each.get("text") != ""]


def renders_image_part(render_probe: RenderMessages, role: str) -> bool:
    """Whether the template writes one placeholder for an image part, and writes it in its place among the text."""
    with contextlib.suppress(Exception):  # A template is a program, and can raise anything.
        text = render_probe(conversation_with(role, [{"type": "image"}, {"type": "text", "text": FIRST_PROBE_TEXT}]))
        return text.count(UNNUMBERED_MARK) == 1 and FIRST_PROBE_TEXT in text.partition(UNNUMBERED_MARK)[2]
    return False
