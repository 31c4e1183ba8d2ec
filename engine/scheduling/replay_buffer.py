"""The scheduler's messages to the detokenizer, kept until they are delivered. A new detokenizer gets them again."""

from collections import deque
from collections.abc import Callable

from chairlift.engine.messages import Generated

MAX_BYTES = 64 << 20


class ReplayBuffer:
    def __init__(self, encode: Callable[[Generated], bytes]) -> None:
        self.frames: deque[bytes] = deque()
        self._encode = encode
        self._last_serial = 0
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        """Nobody is taking the tokens, so steps must wait."""
        return self._bytes > MAX_BYTES

    def append(self, generated: Generated) -> bytes:
        self._last_serial += 1
        generated.serial = self._last_serial
        frame = self._encode(generated)
        self.frames.append(frame)
        self._bytes += len(frame)
        return frame

    def forget_through(self, serial: int) -> None:
        while len(self.frames) > self._last_serial - serial:
            self._bytes -= len(self.frames.popleft())
