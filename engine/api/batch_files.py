"""Reads the input file of `chairlift batch`, in which each line is a prompt or an OpenAI batch request."""

import hashlib
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from chairlift.engine.api.bodies import read_body
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.routes import DIALECTS
from chairlift.engine.errors import ChairliftError, RequestError
from chairlift.engine.protocol import MAX_MESSAGE_BYTES

CHAT_ROUTE = "/v1/chat/completions"
TEXT_ROUTE = "/v1/completions"
EMBEDDINGS_ROUTE = "/v1/embeddings"
# Matches the first line of a JSON array of objects, but not a prompt that merely begins with a bracket.
ARRAY_OF_OBJECTS = re.compile(r'\s*\[\s*(\{\s*(".*)?)?')


class Line(NamedTuple):
    number: int
    text: str
    digest: str  # A hash of the text, and of the settings that affect the line's result.

    @property
    def id(self) -> str:
        return f"batch_req_{self.number}_{self.digest}"


def read_lines(file: IO[str], settings: object) -> Iterator[Line]:
    """Yields the lines that are not blank. `settings` is hashed into each digest, since it affects the results."""
    number = 0
    while text := file.readline(MAX_MESSAGE_BYTES):
        number += 1
        last_piece = text
        # Skip the rest of a line that is too long. It is refused later.
        while last_piece and not last_piece.endswith("\n"):
            last_piece = file.readline(MAX_MESSAGE_BYTES)
        if text.strip():
            text = text.removesuffix("\n")
            digest = hashlib.sha256(ascii((settings, text)).encode()).hexdigest()[:16]
            yield Line(number, text, digest)


def holds_requests(name: str, first_line: str) -> bool:
    """Whether the file with this name holds OpenAI's batch requests, as opposed to one prompt on each line."""
    is_request = first_line.lstrip().startswith("{") and ('"custom_id"' in first_line or '"body"' in first_line)
    return is_request or is_json_name(name)


def is_json_name(name: str) -> bool:
    return name.lower().endswith((".jsonl", ".ndjson", ".json"))


def check_layout(name: str, first_line: str) -> None:
    """Refuses a file that does not have one request or prompt on each line, such as a CSV table or a JSON array."""
    opens_array = first_line.lstrip().startswith("[")
    if name.lower().endswith((".csv", ".tsv")):
        problem = "is a table, and it is not clear which column holds the prompts"
    elif ARRAY_OF_OBJECTS.fullmatch(first_line) or (opens_array and is_json_name(name)):
        problem = "is a JSON array"
    elif first_line.strip() == "{":
        problem = "has its JSON spread over several lines"
    else:
        return
    raise ChairliftError(
        f"{name} {problem}. Give one prompt, or one JSON request, on each line of a .txt or .jsonl file."
    )


def read_request(line: Line) -> Json:
    return read_body(line.text.encode(errors="surrogateescape"))


def plain_request(line: Line, route: str) -> Json:
    """The request that a line stands for in a file with one prompt on each line."""
    body: Json = {"prompt": line.text}
    if route == CHAT_ROUTE:
        body = {"messages": [{"role": "user", "content": line.text}]}
    elif route == EMBEDDINGS_ROUTE:
        body = {"input": line.text}
    return {"custom_id": default_custom_id(line.number), "url": route, "body": body}


def default_custom_id(number: int) -> str:
    return f"line-{number}"


def route_and_body(request: Json) -> tuple[str, Json]:
    route = request.get("url")
    body = request.get("body")
    if str(request.get("method") or "POST").upper() != "POST":
        raise RequestError.invalid("method", "it must be POST")
    if not isinstance(route, str) or route not in DIALECTS:
        raise RequestError.invalid("url", f"it must be one of {', '.join(DIALECTS)}")
    if not isinstance(body, dict):
        raise RequestError.invalid("body", "it must be a JSON object")
    return route, body
