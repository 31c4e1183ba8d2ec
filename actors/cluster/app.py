"""The Ray Serve application that `docs/ray-serve.yaml` names."""

from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chairlift.actors.cluster.remote import RemoteEngine
from chairlift.actors.cluster.replica import Replica
from chairlift.actors.gateway.app import Gateway
from chairlift.actors.runtime.keys import Keys
from chairlift.engine.settings import Settings

ONGOING_REQUESTS = 16_384  # Engines keep their own queues and limits.
QUIET = {"enable_access_log": False}


class Delegated(Response):
    """Ray sends a response by calling it as an ASGI app, so this one is the whole gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._gateway(scope, receive, send)


class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any], keys: Keys | None) -> None:
        self._gateway = Gateway(RemoteEngine(replicas), keys)

    async def __call__(self, request: Request) -> Response:
        return Delegated(self._gateway)


def build(arguments: dict[str, Any]) -> serve.Application:
    """The arguments are the engine's settings, and `keys` and `prefix_routing`."""
    settings = dict(arguments)
    keys, by_prefix = settings.pop("keys", None), settings.pop("prefix_routing", True)
    Settings.checked(**settings)
    common: dict[str, Any] = {"max_ongoing_requests": ONGOING_REQUESTS, "logging_config": QUIET}
    router = RequestRouterConfig.model_validate(
        {"request_router_class": "chairlift.actors.cluster.router:PrefixRouter"}
    )
    routing: dict[str, Any] = {"request_router_config": router} if by_prefix else {}
    engines: Any = serve.deployment(name="engine", **common, **routing)(Replica)
    gateway: Any = serve.deployment(name="gateway", ray_actor_options={"num_cpus": 0}, **common)(Ingress)
    application: serve.Application = gateway.bind(engines.bind(settings), Keys.read(Path(keys)) if keys else None)
    return application
