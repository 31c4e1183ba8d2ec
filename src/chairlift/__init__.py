"""Chairlift: a continuous-batching LLM serving engine. These names are its whole public interface."""

from chairlift.actors.client import AsyncClient, Client, Completion
from chairlift.actors.launcher import launch
from chairlift.engine.errors import ChairliftError, RequestError, StartError
from chairlift.engine.protocol import Delta, EngineInfo, Options, Usage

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
    "launch",
]
