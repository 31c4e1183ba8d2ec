"""OpenAI's form of an error."""

from chairlift.engine.api.fields import with_field_renamed
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import ErrorCode

ERROR_TYPES: dict[ErrorCode, str] = {
    "invalid_request": "invalid_request_error",
    "denied": "authentication_error",
    "deadline": "timeout_error",
    "too_large": "invalid_request_error",
    "overloaded": "rate_limit_error",
    "internal": "server_error",
    "unavailable": "server_error",
}


def error_body(error: RequestError, field_names: dict[str, str] | None = None) -> Json:
    """`field_names` maps the engine's name for an option to its name in the HTTP body, which the error should use."""
    error = with_field_renamed(error, field_names or {})
    code = error.reason or error.code  # `reason` is a finer code, such as "model_not_found", that some errors have.
    return {"error": {"message": str(error), "type": ERROR_TYPES[error.code], "param": error.field, "code": code}}
