"""Reads text that is still arriving. Each method is a generator that yields when it needs more."""

from collections.abc import Callable, Generator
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


class Scanner:
    def __init__(self) -> None:
        self.text, self.ended = "", False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def wait(self, enough: Callable[[str], object]) -> Scan[None]:
        while not (self.ended or enough(self.text)):
            yield

    def rest(self, emit: Emit) -> Scan[None]:
        while True:
            emit(self.take(len(self.text)))
            yield

    def until(self, marker: str, emit: Emit) -> Scan[bool]:
        """Emit what comes before the marker, and drop the marker. False if the text ends first."""
        while (place := self.text.find(marker)) < 0:
            emit(self.take(len(self.text) if self.ended else possible_start(self.text, marker)))
            if self.ended:
                return False
            yield
        emit(self.take(place))
        self.take(len(marker))
        return True

    def sees(self, word: str) -> Scan[bool]:
        """Whether this word comes next, after any white space."""
        yield from self.wait(lambda text: len(text.lstrip()) >= len(word) or not word.startswith(text.lstrip()))
        return self.text.lstrip().startswith(word)

    def skip_space(self) -> Scan[None]:
        yield from self.wait(str.strip)
        self.text = self.text.lstrip()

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
