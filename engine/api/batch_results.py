"""A batch's output file. Results are only appended while the batch runs, and put in order at the end.

A result is an answer or an error. Its id holds the number and the digest (a hash) of its input line, so a later run
knows which lines are done, even if other lines were edited, added or removed. An answer also holds a digest of the
model, so a later run notices when the weights or the settings have changed under the same model name.
"""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from chairlift.engine.api.batch_files import Line, default_custom_id
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import ChairliftError, RequestError

RESULT_ID = re.compile(rb'\{"id": "batch_req_(?P<number>\d+)_(?P<digest>[0-9a-f]{16})", ')
MODEL_DIGEST = re.compile(rb'"model_digest": "([0-9a-f]+)", ')  # This comes right after RESULT_ID.
RESULT_START = b'{"id": "batch_req_'


def answer_line(line: Line, custom_id: Any, body: Json, model_digest: str | None) -> bytes:
    head = {"id": line.id, "model_digest": model_digest, "custom_id": custom_id}
    return encode(head | {"response": response_of(line, 200, body), "error": None})


def error_line(line: Line, custom_id: Any, status: int, body: Json, error: RequestError) -> bytes:
    message = body.get("error", {}).get("message", error)  # The body's message names request fields as its API does.
    summary = {"code": error.reason or error.code, "message": f"Line {line.number}: {message}"}
    response = response_of(line, status, body)
    return encode({"id": line.id, "custom_id": custom_id, "response": response, "error": summary})


def response_of(line: Line, status: int, body: Json) -> Json:
    return {"status_code": status, "request_id": body.get("id", line.id), "body": body}


def encode(record: Json) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def is_error(result: bytes) -> bool:
    return not result.endswith(b'"error": null}\n')


def has_id_of(result: bytes, line: Line) -> bool:
    return result.startswith(f'{{"id": "{line.id}", '.encode())


def is_partly_written(result: bytes) -> bool:
    """A crash during a write leaves such a line at the end of the file."""
    if result.endswith(b"\n"):
        return False
    written = result.rstrip(b"\0")  # A crash can leave the file longer than what reached the disk.
    return written.startswith(RESULT_START) or RESULT_START.startswith(written)


def renumbered(result: bytes, line: Line) -> bytes:
    """The stored result, with its ids updated if its input line now has another number."""
    if has_id_of(result, line):
        return result
    record = json.loads(result)
    _, _, old_number, _ = record["id"].split("_")
    if record["custom_id"] == default_custom_id(int(old_number)):
        record["custom_id"] = default_custom_id(line.number)
    return encode(record | {"id": line.id})


class Results:
    """Matches the results of an earlier run to input lines. Only those that are out of order are indexed in memory."""

    def __init__(self, file: IO[bytes], path: Path, lines: Iterable[Line], digests: Container[str] | None) -> None:
        """Raises ChairliftError, and changes nothing, if `file` holds anything but results of the input `lines`.

        `digests` has the digest of each served model. With None, the answers of any model are kept.
        """
        self._file = file
        self._model_digests = digests
        self._path = path
        self._in_order_count = 0  # The results at the start of the file that already match their input lines.
        # The file offsets of out-of-order results that no input line has claimed yet.
        self._offsets_by_digest: defaultdict[str, list[int]] = defaultdict(list)
        self._offset_by_line: dict[int, int] = {}  # The keys are input line numbers.
        self._needs_sorting = False
        self.failed = 0
        self.superseded = 0  # The count of results whose input lines have been edited or removed.
        self.without_digest_count = 0  # The count of results without a model digest, which old releases did not store.
        remaining_lines = iter(lines)
        size, first_unmatched = self._read(remaining_lines)
        if self._offsets_by_digest:
            for line in chain(first_unmatched, remaining_lines):
                if offsets := self._offsets_by_digest.get(line.digest):
                    self._offset_by_line[line.number] = offsets.pop(0)
        if any(self._offsets_by_digest.values()) and not self.done:
            raise self._foreign_result_error(1)
        file.truncate(size)

    @property
    def done(self) -> int:
        """The count of lines that need not run again."""
        return self._in_order_count + len(self._offset_by_line)

    @property
    def superseded_path(self) -> Path:
        return self._path.with_name(f"{self._path.name}.superseded")

    def to_run(self, lines: Iterable[Line]) -> Iterator[Line]:
        return (line for line in islice(lines, self._in_order_count, None) if line.number not in self._offset_by_line)

    def append(self, line: Line, result: bytes) -> None:
        if self._needs_sorting:
            self._offset_by_line[line.number] = self._file.seek(0, os.SEEK_END)
        self._file.write(result)
        self._file.flush()
        if is_error(result):
            self.failed += 1

    def finish(self, lines: Iterable[Line]) -> None:
        """Leave one result for each line, in order. Results whose lines are gone move to `superseded_path`."""
        if not self._needs_sorting:
            return
        orphans = sorted(chain.from_iterable(self._offsets_by_digest.values()))
        if orphans:
            with self.superseded_path.open("ab") as superseded_file:
                superseded_file.writelines(map(self._result_at, orphans))
            self.superseded = len(orphans)
        target = self._path.resolve()
        temporary = target.with_name(f".{target.name}.sorting")
        with temporary.open("wb") as sorted_file:
            shutil.copymode(target, temporary)
            self._file.seek(0)
            sorted_file.writelines(islice(self._file, self._in_order_count))
            for line in islice(lines, self._in_order_count, None):
                sorted_file.write(renumbered(self._result_at(self._offset_by_line[line.number]), line))
            sorted_file.flush()
            os.fsync(sorted_file.fileno())
        temporary.replace(target)

    def _read(self, lines: Iterator[Line]) -> tuple[int, list[Line]]:
        """Returns the file's size without an incomplete last line, and the first unmatched input line, if any."""
        size = 0
        first_unmatched = []
        for number, result in enumerate(self._file, 1):
            if is_partly_written(result):
                break
            id_match = RESULT_ID.match(result)
            if not id_match:
                raise self._foreign_result_error(number)
            if not is_error(result):
                self._check_model(number, MODEL_DIGEST.match(result, id_match.end()))
            line = None if self._needs_sorting else next(lines, None)
            if line and has_id_of(result, line) and not is_error(result):
                self._in_order_count += 1
            else:
                self._needs_sorting = True
                if line:
                    first_unmatched.append(line)
                if not is_error(result):
                    self._offsets_by_digest[id_match["digest"].decode()].append(size)
            size += len(result)
        return size, first_unmatched

    def _check_model(self, number: int, digest_match: re.Match[bytes] | None) -> None:
        if not digest_match:
            self.without_digest_count += 1
        elif self._model_digests is not None and digest_match[1].decode() not in self._model_digests:
            raise ChairliftError(
                f"Line {number} of {self._path} was answered by another model: its name, its files, its chat template "
                "or a setting such as --quantize has changed since. The file is left as it is. Choose another output "
                "to compute everything again, or add --keep-results to keep those answers."
            )

    def _result_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _foreign_result_error(self, number: int) -> ChairliftError:
        return ChairliftError(
            f"Line {number} of {self._path} is not a result of this input with these flags and this model, "
            "so the file is left as it is. Choose another output, or remove it."
        )
