"""The routes that run the model, each with its `Dialect`: the code that reads its body and formats its replies."""

from chairlift.engine.api import pooling
from chairlift.engine.api.anthropic import messages
from chairlift.engine.api.dialect import Dialect
from chairlift.engine.api.openai import chat, completions
from chairlift.engine.api.openai.responses import request as responses

DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": chat.DIALECT,
    "/v1/completions": completions.DIALECT,
    "/v1/responses": responses.DIALECT,
    "/v1/messages": messages.DIALECT,
    "/v1/embeddings": pooling.EMBEDDINGS,
    "/v2/embed": pooling.COHERE_EMBED,
    "/pooling": pooling.POOLING,
    "/score": pooling.SCORE,
    "/v1/score": pooling.SCORE,
    "/rerank": pooling.RERANK,
    "/v1/rerank": pooling.RERANK,
    "/v2/rerank": pooling.RERANK,  # Where Cohere's newer client sends it.
}
DEFAULT_DIALECT = completions.DIALECT


def dialect_of(path: str) -> Dialect:
    """A path below a dialect's route has that dialect too. Other paths use the default dialect for their errors."""
    return next((dialect for route, dialect in DIALECTS.items() if path.startswith(route)), DEFAULT_DIALECT)
