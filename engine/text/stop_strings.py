"""Watches an answer for its stop strings."""

from chairlift.engine.protocol import Options
from chairlift.engine.text.scanner import possible_start


class StopMatcher:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, options: Options) -> None:
        self._stops = options.stop
        self._included = options.include_stop_str_in_output
        self.held = ""
        self.found = False

    def release(self, text: str, may_stop: bool) -> str:
        """Take in more text, and give back what is safe to send."""
        self.held += text
        matches = [(place, stop) for stop in self._stops if may_stop and (place := self.held.find(stop)) >= 0]
        if matches:
            place, stop = min(matches)
            released = self.held[: place + len(stop) if self._included else place]
            self.held = ""
            self.found = True
            return released
        safe = min(possible_start(self.held, stop) for stop in self._stops)
        if self.held[safe:] in self._stops:  # Too early to count.
            safe = len(self.held)
        released, self.held = self.held[:safe], self.held[safe:]
        return released
