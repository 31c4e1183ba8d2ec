"""Finds stop strings in an answer as its text arrives."""

import bisect
from collections.abc import Iterable


class StopStrings:
    """A request's stop strings, prepared once for all its choices (its `n` outputs)."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.sorted = sorted(set(stops) - {""})
        self.first_characters = frozenset(stop[0] for stop in self.sorted)

    def any_starts_with(self, text: str) -> bool:
        index = bisect.bisect_left(self.sorted, text)
        return index < len(self.sorted) and self.sorted[index].startswith(text)


class StopMatcher:
    """Follows one choice's answer, and holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: StopStrings, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self.held = ""  # The answer's longest suffix that is the start of a stop string.
        self.found = ""  # The stop string that has matched.

    def release(self, new_text: str, may_stop: bool) -> str:
        """Take in one token's text, and return what is safe to send. `may_stop` is false until `min_tokens` is met."""
        if not self.held and self._stops.first_characters.isdisjoint(new_text):
            return new_text
        text = self.held + new_text
        if may_stop and any(map(text.__contains__, self._stops.sorted)) and (matches := self._matches_in(text)):
            start, self.found = min(matches)
            self.held = ""
            return text[:start] + (self.found if self._include_stop else "")
        # Over a whole answer this search is linear, because text before `hold_from` is never searched again.
        hold_from = next((start for start in range(len(text)) if self._stops.any_starts_with(text[start:])), len(text))
        if text[hold_from:] in self._stops.sorted:  # A whole stop string gets here only before `min_tokens`. Ignore it.
            hold_from = len(text)
        self.held = text[hold_from:]
        return text[:hold_from]

    def _matches_in(self, text: str) -> list[tuple[int, str]]:
        """The start and the text of each stop string that ends in the new text, after the held part."""
        starts = (text.find(stop, max(0, len(self.held) - len(stop) + 1)) for stop in self._stops.sorted)
        return [(start, stop) for start, stop in zip(starts, self._stops.sorted, strict=True) if start >= 0]
