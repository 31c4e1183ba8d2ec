"""The lines of a batch's input and output. Each result's id names its input line, which is what lets a run resume."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from chairlift.engine.errors import ChairliftError, RequestError
from chairlift.engine.openai.requests import read_body
from chairlift.engine.protocol import MAX_MESSAGE_BYTES

ROUTES = {"/v1/chat/completions": True, "/v1/completions": False}  # Whether each is a chat.


class Line(NamedTuple):
    number: int
    text: str
    id: str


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
            yield Line(number, text, f"batch_req_{number}_{digest}")


def holds_requests(name: str, first_line: str) -> bool:
    """Whether the file is OpenAI's JSON Lines, and not one prompt on each line."""
    looks_so = first_line.lstrip().startswith("{") and ('"custom_id"' in first_line or '"body"' in first_line)
    return looks_so or name.lower().endswith((".jsonl", ".ndjson", ".json"))


def read_request(line: Line) -> tuple[Any, str | None, Any]:
    """A line's custom id, route and body, as far as it has them."""
    request = read_body(line.text.encode(errors="surrogateescape"))
    if request.get("method", "POST") != "POST":
        raise RequestError.invalid("method", "it must be POST")
    return request.get("custom_id"), request.get("url"), request.get("body")


def result_line(line: Line, custom_id: Any, status: int, body: dict[str, Any]) -> bytes:
    error = body.get("error") and {
        "code": body["error"]["code"],
        "message": f"Line {line.number}: {body['error']['message']}",
    }
    response = {"status_code": status, "request_id": body.get("id", line.id), "body": body}
    record = {"id": line.id, "custom_id": custom_id, "response": response, "error": error}
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def is_error(result: bytes) -> bool:
    return not result.endswith(b'"error": null}\n')


def finished_part(results: Iterable[bytes], lines: Iterator[Line], name: str) -> tuple[int, int, int]:
    """How many results are there, how many of them are errors, and their size. A torn last line does not count."""
    count = failed = size = 0
    for result in results:
        line = next(lines, None)
        start = f'{{"id": "{line.id}", '.encode() if line else b"\0"
        if not result.endswith(b"\n") and (result.startswith(start) or start.startswith(result)):
            break
        if not result.startswith(start):
            raise ChairliftError(
                f"Line {count + 1} of {name} is not a result of this input with these flags and this model, "
                "so the file is left as it is. Choose another output, or remove it."
            )
        count, failed, size = count + 1, failed + is_error(result), size + len(result)
    return count, failed, size
