"""Reads text that is still arriving, at a constant cost for each character.

A parser is a generator, which yields when it needs more text. It leaves at most a few times `MAX_LOOKAHEAD` characters
unread. To take text is to consume it, and `emit` receives taken text. A marker is a fixed string, such as `</think>`.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]  # A parser whose result is a T. Call it with `yield from`.
Emit = Callable[[str], object]

MAX_LOOKAHEAD = 1024  # The most characters that a parser may look at without taking them.
SPACE = re.compile(r"\s*")
BOUNDED_SPACE = re.compile(rf"\s{{0,{MAX_LOOKAHEAD}}}")


@functools.cache
def marker_pattern(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """A pattern that finds a marker. While more text may come, it also finds a partial marker at the text's end."""
    alternatives = [re.escape(marker) for marker in markers]
    if not ended:
        for marker in markers:
            alternatives += [re.escape(marker[:length]) + r"\Z" for length in range(1, len(marker))]
    return re.compile("|".join(alternatives))


def ignore(text: str) -> None:
    return


class Scanner:
    def __init__(self) -> None:
        self.ended = False  # True once no more text will be fed.
        self.taken_count = 0  # Characters taken since the start.
        self._buffer = ""
        self._position = 0  # The index of the buffer's first unread character.
        self._recorded: list[str] | None = None  # None unless a recording is in progress.

    def feed(self, text: str, ended: bool) -> None:
        self._buffer = self._buffer[self._position :] + text
        self._position = 0
        self.ended = ended

    @property
    def unread_count(self) -> int:
        return len(self._buffer) - self._position

    def peek(self, count: int) -> str:
        return self._buffer[self._position : self._position + count]

    def take(self, count: int) -> str:
        text = self.peek(count)
        self._position += len(text)
        self.taken_count += len(text)
        if self._recorded is not None:
            self._recorded.append(text)
        return text

    def start_recording(self) -> None:
        """Record the text that is taken from now on, until `stop_recording` returns it."""
        self._recorded = []

    def stop_recording(self) -> str:
        text = "".join(self._recorded or ())
        self._recorded = None
        return text

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Try the pattern on what comes next, and take nothing."""
        return pattern.match(self.peek(MAX_LOOKAHEAD))

    def wait_for(self, pattern: re.Pattern[str]) -> Scan[None]:
        """Wait until the pattern matches what comes next, the text ends, or `MAX_LOOKAHEAD` characters are unread."""
        while not (self.ended or self.unread_count >= MAX_LOOKAHEAD or self.match(pattern)):
            yield

    def rest(self, emit: Emit) -> Scan[None]:
        """Emit all the remaining text, as it comes."""
        while True:
            emit(self.take(self.unread_count))
            if self.ended:
                return
            yield

    def until(self, markers: tuple[str, ...], emit: Emit) -> Scan[bool]:
        """Emit what comes before the first marker, and leave the marker unread. False if the text ends first."""
        while True:
            found = marker_pattern(markers, self.ended).search(self._buffer, self._position)
            emit(self.take(found.start() - self._position if found else self.unread_count))
            if found and found[0] in markers:
                return True
            if self.ended:
                return False
            yield

    def through(self, marker: str, emit: Emit) -> Scan[bool]:
        """Emit what comes before the marker, and drop the marker. False if the text ends first."""
        found = yield from self.until((marker,), emit)
        self.take(len(marker))
        return found

    def sees(self, word: str) -> Scan[bool]:
        """Whether this word comes next, after any white space. Nothing is taken."""
        while True:
            upcoming = self._peek_past_space(len(word))
            could_still_match = upcoming != word and word.startswith(upcoming)
            if self.ended or not could_still_match:
                return upcoming == word
            yield

    def accept(self, word: str) -> Scan[bool]:
        """Take the word if it comes next, after any white space. If the text ends mid-word, take that part too."""
        word = word.strip()
        if not word:
            return True
        was_seen = yield from self.sees(word)
        if word.startswith(self._peek_past_space(len(word))):
            self.take(self._run_length(BOUNDED_SPACE) + len(word))
        return was_seen

    def span(self, characters: re.Pattern[str]) -> Scan[str]:
        """Take the longest run of characters from a class. The pattern must have the form `[...]*`."""
        pieces = []
        while True:
            pieces.append(self.take(self._run_length(characters)))
            if self.unread_count or self.ended:
                return "".join(pieces)
            yield

    def skip_space(self) -> Scan[None]:
        yield from self.span(SPACE)

    def json_object(self, emit: Emit) -> Scan[None]:
        """Emit the object that starts here, as it comes, up to its closing brace."""
        braces = BraceCounter()
        while True:
            for index in range(self._position, len(self._buffer)):
                braces.read(self._buffer[index])
                if braces.depth == 0:
                    emit(self.take(index + 1 - self._position))
                    return
            emit(self.take(self.unread_count))
            if self.ended:
                return
            yield

    def _run_length(self, pattern: re.Pattern[str]) -> int:
        run = pattern.match(self._buffer, self._position)
        return run.end() - self._position if run else 0

    def _peek_past_space(self, count: int) -> str:
        start = self._position + self._run_length(BOUNDED_SPACE)
        return self._buffer[start : start + count]


class BraceCounter:
    """Follows JSON text, and counts the braces that are open outside its strings."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def read(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1
