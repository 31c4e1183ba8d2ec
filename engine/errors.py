"""The errors that users see."""

from typing import Any

from chairlift.engine.protocol import ErrorCode, Failure, RequestId


class ChairliftError(Exception):
    """Its message is complete, and is shown without a traceback."""


class StartError(ChairliftError):
    """The engine cannot start, or cannot go on."""


class RequestError(ChairliftError):
    """One request failed. `code` says whose fault that was, and `field` which part of the request."""

    def __init__(self, message: str, code: ErrorCode = "invalid_request", field: str | None = None) -> None:
        super().__init__(message)
        self.code, self.field = code, field
        self.resume: dict[str, Any] | None = None  # For a stream that broke: options that take it up where it stopped.

    @classmethod
    def invalid(cls, field: str, problem: object, code: ErrorCode = "invalid_request") -> "RequestError":
        return cls(f"{field}: {problem}", code, field)

    @property
    def retry(self) -> bool:
        """Whether the same request may succeed later."""
        return self.code in ("overloaded", "unavailable")

    def as_event(self, id: RequestId | None) -> Failure:
        return Failure(id, self.code, str(self), self.field, self.retry)
