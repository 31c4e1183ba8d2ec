"""Chairlift: a continuous-batching LLM serving engine. These names are its whole public interface."""

from chairlift.actors.client.clients import AsyncClient, Client
from chairlift.actors.client.launch import launch
from chairlift.engine.requests.answers import Choice, Completion
from chairlift.engine.errors import ChairliftError, RequestError, StartError
from chairlift.engine.protocol import Accepted, Delta, EngineInfo, Health, Options, Tokens, ToolCall, Usage

__all__ = [
    "AsyncClient",
    "ChairliftError",
    "Client",
    "Completion",
    "Delta",
    "EngineInfo",
    "Options",
    "RequestError",
    "StartError",
    "Usage",
    "Accepted",
    "Choice",
    "Health",
    "Tokens",
    "ToolCall",
    "launch",
]
