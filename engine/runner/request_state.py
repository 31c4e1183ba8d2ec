"""What the host knows of the sequence in a row."""

from array import array
from dataclasses import dataclass

from chairlift.engine.errors import as_request_error
from chairlift.engine.protocol import Failure
from chairlift.engine.runner.constraint import Constraint


@dataclass(slots=True)
class RequestState:
    request: int
    tokens: "array[int]"  # As far as results have been read. The device can be ahead.
    eos_token_ids: list[int]
    constraint: Constraint | None = None
    failure: Failure | None = None

    def fail(self, error: Exception) -> None:
        """The next result reports it. The row is still computed until the scheduler has heard."""
        self.failure = as_request_error(error, "executor", self.request).as_event(None)
