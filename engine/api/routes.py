"""The routes that generate, each with its dialect."""

from chairlift.engine.api.dialect import Dialect
from chairlift.engine.api.openai import chat, completions

DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": chat.DIALECT,
    "/v1/completions": completions.DIALECT,
}
DEFAULT_DIALECT = completions.DIALECT  # Every other route takes its key and words its errors like this one.
