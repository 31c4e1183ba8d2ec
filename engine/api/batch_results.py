"""A batch's output file. Results are only ever appended while it runs, and put in order at the end.

Each result's id has the number and the digest of its input line. So a later run knows which lines are done, even if
others have been mended, added or removed.
"""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from chairlift.engine.api.batch_files import Line
from chairlift.engine.errors import ChairliftError

HEAD = re.compile(rb'\{"id": "batch_req_(?P<number>\d+)_(?P<digest>[0-9a-f]{16})", ')
HEAD_START = b'{"id": "batch_req_'


def result_line(line: Line, custom_id: Any, status: int, body: dict[str, Any]) -> bytes:
    error = body.get("error") and {
        "code": body["error"]["code"],
        "message": f"Line {line.number}: {body['error']['message']}",
    }
    response = {"status_code": status, "request_id": body.get("id", line.id), "body": body}
    return encode({"id": line.id, "custom_id": custom_id, "response": response, "error": error})


def encode(record: dict[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def is_error(result: bytes) -> bool:
    return not result.endswith(b'"error": null}\n')


def renumbered(result: bytes, line: Line) -> bytes:
    """The result of a line that may have moved."""
    if result.startswith(f'{{"id": "{line.id}", '.encode()):
        return result
    record = json.loads(result)
    if record["custom_id"] == f"line-{record['id'].split('_')[2]}":
        record["custom_id"] = f"line-{line.number}"
    return encode(record | {"id": line.id})


class Results:
    """Memory grows only with the results that are out of place. A run that simply goes on has none."""

    def __init__(self, file: IO[bytes], path: Path, lines: Iterable[Line]) -> None:
        """Raises ChairliftError, and leaves the file as it is, if it holds anything but this input's results."""
        self._file = file
        self._path = path
        self._in_place = 0  # Leading results that are right where they are,
        self._spare: defaultdict[str, list[int]] = defaultdict(list)  # and the offsets of later ones, by digest.
        self._assigned: dict[int, int] = {}  # Offsets, by the number of the input line that each answers.
        self._needs_sorting = False
        self.failed = 0
        self.superseded = 0
        remaining = iter(lines)
        size, first_open = self._read(remaining)
        for line in chain(first_open, remaining) if self._spare else ():
            if self._spare.get(line.digest):
                self._assigned[line.number] = self._spare[line.digest].pop(0)
        if any(self._spare.values()) and not self.done:
            raise self._foreign(1)
        file.truncate(size)

    @property
    def done(self) -> int:
        """Lines that need not run again."""
        return self._in_place + len(self._assigned)

    @property
    def superseded_path(self) -> Path:
        return self._path.with_name(f"{self._path.name}.superseded")

    def to_run(self, lines: Iterable[Line]) -> Iterator[Line]:
        return (line for line in islice(lines, self._in_place, None) if line.number not in self._assigned)

    def append(self, line: Line, result: bytes) -> None:
        if self._needs_sorting:
            self._assigned[line.number] = self._file.seek(0, os.SEEK_END)
        self._file.write(result)
        self._file.flush()
        self.failed += is_error(result)

    def finish(self, lines: Iterable[Line]) -> None:
        """Leave one result for each line, in order. Those whose lines are gone are kept in another file."""
        if not self._needs_sorting:
            return
        if orphans := sorted(offset for offsets in self._spare.values() for offset in offsets):
            with self.superseded_path.open("ab") as kept:
                kept.writelines(map(self._result_at, orphans))
            self.superseded = len(orphans)
        target = self._path.resolve()
        draft = target.with_name(f".{target.name}.sorting")
        with draft.open("wb") as ordered:
            shutil.copymode(target, draft)
            self._file.seek(0)
            ordered.writelines(islice(self._file, self._in_place))
            for line in islice(lines, self._in_place, None):
                ordered.write(renumbered(self._result_at(self._assigned[line.number]), line))
            ordered.flush()
            os.fsync(ordered.fileno())
        draft.replace(target)

    def _read(self, lines: Iterator[Line]) -> tuple[int, list[Line]]:
        """The size without a torn last line, and the input line at which the two first differ."""
        size, first_open = 0, []
        for count, result in enumerate(self._file, 1):
            head = HEAD.match(result)
            if not result.endswith(b"\n"):
                torn = result.rstrip(b"\0")  # A crash can leave the file longer than what reached the disk.
                if torn.startswith(HEAD_START) or HEAD_START.startswith(torn):
                    break
            if not head:
                raise self._foreign(count)
            line = None if self._needs_sorting else next(lines, None)
            if line and result.startswith(f'{{"id": "{line.id}", '.encode()) and not is_error(result):
                self._in_place += 1
            else:
                first_open += [line] if line else []
                self._needs_sorting = True
                if not is_error(result):
                    self._spare[head["digest"].decode()].append(size)
            size += len(result)
        return size, first_open

    def _result_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _foreign(self, number: int) -> ChairliftError:
        return ChairliftError(
            f"Line {number} of {self._path} is not a result of this input with these flags and this model, "
            "so the file is left as it is. Choose another output, or remove it."
        )
