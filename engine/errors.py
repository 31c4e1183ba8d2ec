"""The errors that users see."""

import sys
import traceback
from typing import Any

from chairlift.engine.protocol import ErrorCode, ErrorReason, Failure, RequestId


class ChairliftError(Exception):
    """An error whose message says everything, so it is shown without a traceback."""


class StartError(ChairliftError):
    """The engine cannot start, or cannot go on."""


class RequestError(ChairliftError):
    """One request failed. `code` is the kind of failure, `reason` a finer code, and `field` the faulty option."""

    def __init__(
        self,
        message: str,
        code: ErrorCode = "invalid_request",
        field: str | None = None,
        reason: ErrorReason | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.field = field
        self.reason = reason
        self.resume: dict[str, Any] | None = None  # The options that resume a broken stream where it stopped.
        self.is_from_engine = False  # An error that comes from an engine has already been logged.

    @classmethod
    def invalid(cls, field: str, problem: object, code: ErrorCode = "invalid_request") -> "RequestError":
        return cls(f"{field}: {problem}", code, field)

    @classmethod
    def too_long(cls, length: str, context: int) -> "RequestError":
        """`length` is a phrase such as "its 900 tokens". Agents match this error's wording to compact their history."""
        limit = f"This model's maximum context length is {context} tokens, and {length} leave no room in it."
        message = f"prompt: the prompt is too long. {limit}"
        return cls(message, "invalid_request", "prompt", "context_length_exceeded")

    @classmethod
    def not_served(cls, name: str, served: list[str]) -> "RequestError":
        choice = "The model is" if len(served) == 1 else "The models are"
        message = f"model: {name[:200]!r} is not served here. {choice} {', '.join(map(repr, served))}."
        return cls(message, "invalid_request", "model", "model_not_found")

    @classmethod
    def from_event(cls, failure: Failure) -> "RequestError":
        error = cls(failure.message, failure.code, failure.field, failure.reason)
        error.is_from_engine = failure.reason != "model_not_found"  # An unknown model has no engine to log it.
        return error

    @property
    def retry(self) -> bool:
        """Whether the same request may succeed later."""
        return self.code in ("overloaded", "unavailable")

    def as_event(self, id: RequestId | None) -> Failure:
        return Failure(id, self.code, str(self), self.field, self.retry, self.reason)


def as_request_error(error: Exception, actor: str, request: int) -> RequestError:
    """Prints an unexpected exception, and makes it an error that fails only this request. `actor` names our process."""
    if isinstance(error, RequestError):
        return error
    print_failure(f"The {actor} failed on request {request}", error)
    return RequestError(f"The {actor} failed on this request, with a {type(error).__name__}.", "internal")


def print_failure(heading: str, error: BaseException | None, detail: str = "") -> None:
    """Prints the traceback without the error's own message, which could quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__ if error else None))
    print(f"{heading}:\n{frames}{type(error).__name__}{detail}", file=sys.stderr, flush=True)


def first_line(error: object) -> str:
    """The start of a library's error, short enough to quote in ours."""
    return str(error).strip().partition("\n")[0][:500]
