"""The lines of a batch's input."""

import hashlib
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from chairlift.engine.api.openai.requests import read_body
from chairlift.engine.errors import ChairliftError, RequestError
from chairlift.engine.protocol import MAX_MESSAGE_BYTES

ROUTES = {"/v1/chat/completions": True, "/v1/completions": False}  # Whether each is a chat.


class Line(NamedTuple):
    number: int
    text: str
    digest: str  # Of the text, and of all else that decides its result.

    @property
    def id(self) -> str:
        return f"batch_req_{self.number}_{self.digest}"


def read_lines(file: IO[str], settings: object) -> Iterator[Line]:
    """The lines that are not blank. `settings` is whatever else decides their results."""
    number = 0
    while text := file.readline(MAX_MESSAGE_BYTES):
        number, rest = number + 1, text
        while rest and not rest.endswith("\n"):  # Too long a line is cut, and then refused for its size.
            rest = file.readline(MAX_MESSAGE_BYTES)
        if text.strip():
            text = text.removesuffix("\n")
            digest = hashlib.sha256(ascii((settings, text)).encode()).hexdigest()[:16]
            yield Line(number, text, digest)


def holds_requests(name: str, first_line: str) -> bool:
    """Whether the file is OpenAI's JSON Lines, and not one prompt on each line."""
    looks_so = first_line.lstrip().startswith("{") and ('"custom_id"' in first_line or '"body"' in first_line)
    return looks_so or is_json_name(name)


def is_json_name(name: str) -> bool:
    return name.lower().endswith((".jsonl", ".ndjson", ".json"))


def check_layout(name: str, first_line: str) -> None:
    """Refuse a file whose lines are not its requests."""
    if name.lower().endswith((".csv", ".tsv")):
        problem = "is a table, and which column holds the prompts cannot be told"
    elif re.fullmatch(r'\s*\[\s*(\{\s*(".*)?)?', first_line) or (is_json_name(name) and first_line.lstrip()[0] == "["):
        problem = "is a JSON array"
    elif first_line.strip() == "{":
        problem = "has its JSON spread over several lines"
    else:
        return
    raise ChairliftError(
        f"{name} {problem}. Give one prompt, or one JSON request, on each line of a .txt or .jsonl file."
    )


def read_request(line: Line) -> dict[str, Any]:
    return read_body(line.text.encode(errors="surrogateescape"))


def route_and_body(request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    route, body = request.get("url"), request.get("body")
    if str(request.get("method") or "POST").upper() != "POST":
        raise RequestError.invalid("method", "it must be POST")
    if not isinstance(route, str) or route not in ROUTES:
        raise RequestError.invalid("url", f"it must be one of {', '.join(ROUTES)}")
    if not isinstance(body, dict):
        raise RequestError.invalid("body", "it must be a JSON object")
    return route, body
