"""Reads text that is still arriving. Each method is a generator that yields when it needs more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Emit = Callable[[str], object]


def possible_start(text: str, marker: str) -> int:
    """Where in the text the marker could yet turn out to begin, or the text's end."""
    place = text.find(marker[0], max(0, len(text) - len(marker)))
    while place >= 0 and not marker.startswith(text[place:]):
        place = text.find(marker[0], place + 1)
    return place if place >= 0 else len(text)


def ignore(text: str) -> None:
    return


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self._taken: list[str] = []

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self._taken.append(taken)
        return taken

    def recall(self) -> str:
        """All that has been taken since the last call."""
        taken, self._taken = "".join(self._taken), []
        return taken

    def wait(self, enough: Callable[[str], object]) -> Scan[None]:
        while not (self.ended or enough(self.text)):
            yield

    def rest(self, emit: Emit) -> Scan[None]:
        while True:
            emit(self.take(len(self.text)))
            if self.ended:
                return
            yield

    def until(self, markers: Sequence[str], emit: Emit) -> Scan[str | None]:
        """Emit what comes before the first marker, and stop in front of it. None if the text ends first."""
        while True:
            place, marker = min(
                ((self.text.find(each), each) for each in markers if each in self.text), default=(0, "")
            )
            unsure = len(self.text) if self.ended else min(possible_start(self.text, each) for each in markers)
            if marker and place <= unsure:
                emit(self.take(place))
                return marker
            emit(self.take(unsure))
            if self.ended:
                return None
            yield

    def through(self, marker: str, emit: Emit) -> Scan[bool]:
        """Emit what comes before the marker, and drop the marker. False if the text ends first."""
        found = yield from self.until([marker], emit)
        self.take(len(marker))
        return found is not None

    def sees(self, word: str) -> Scan[bool]:
        """Whether this word comes next, after any white space."""
        yield from self.wait(lambda text: len(text.lstrip()) >= len(word) or not word.startswith(text.lstrip()))
        return self.text.lstrip().startswith(word)

    def accept(self, word: str) -> Scan[bool]:
        """Take the word if it comes next, after any white space. The start of it at the very end is taken too."""
        if not (word := word.strip()):
            return True
        seen = yield from self.sees(word)
        if seen or word.startswith(self.text.lstrip()):
            self.take(len(self.text) - len(self.text.lstrip()) + len(word))
        return seen

    def span(self, characters: re.Pattern[str]) -> Scan[str]:
        """Take the longest run of these characters. The pattern must also match nothing."""

        def length(text: str) -> int:
            match = characters.match(text)
            return match.end() if match else 0

        yield from self.wait(lambda text: length(text) < len(text))
        return self.take(length(self.text))

    def skip_space(self) -> Scan[None]:
        yield from self.wait(str.strip)
        self.take(len(self.text) - len(self.text.lstrip()))

    def json_object(self, emit: Emit) -> Scan[None]:
        """Emit the object that starts here, as it comes, up to its closing brace."""
        depth, quoted, escaped = 0, False, False
        while True:
            for count, character in enumerate(self.text, 1):
                if quoted:
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                else:
                    quoted, depth = character == '"', depth + (character == "{") - (character == "}")
                    if not depth:
                        emit(self.take(count))
                        return
            emit(self.take(len(self.text)))
            if self.ended:
                return
            yield
