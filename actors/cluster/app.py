"""The Ray Serve application that `docs/ray-serve.yaml` names: an HTTP gateway, and an engine in each replica."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chairlift.actors.cluster.config import AppArguments
from chairlift.actors.cluster.remote import RemoteEngine
from chairlift.actors.cluster.replica import Replica, bind_replica_port_to_node_address
from chairlift.actors.gateway.app import Gateway
from chairlift.actors.runtime.console import Console
from chairlift.actors.runtime.keys import Keys
from chairlift.engine.settings import ServerSettings

PREFIX_ROUTER = "chairlift.actors.cluster.router:PrefixRouter"
DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 16_384,  # High, because engines keep their own queues and limits.
    "logging_config": {"enable_access_log": False},
}


class GatewayResponse(Response):
    """Ray sends a response by calling it as an ASGI app, so this response can hand the whole request to the gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._gateway(scope, receive, send)


class Ingress:
    """The deployment that receives the HTTP requests."""

    def __init__(self, replicas: DeploymentHandle[Any], keys: Keys | None, access: ServerSettings) -> None:
        bind_replica_port_to_node_address()
        self._gateway = Gateway(
            RemoteEngine(replicas),
            keys,
            allowed_origins=access.allowed_origins,
            allow_keyless=access.allow_keyless,
            log=Console(access.log_requests).print,
        )

    async def __call__(self, request: Request) -> Response:
        return GatewayResponse(self._gateway)


def build(args: dict[str, Any]) -> serve.Application:
    """`args` holds the settings, and `prefix_routing`."""
    arguments = AppArguments.checked(args)
    engine_options = dict(DEPLOYMENT_OPTIONS)
    if arguments.prefix_routing:
        router = RequestRouterConfig.model_validate({"request_router_class": PREFIX_ROUTER})
        engine_options["request_router_config"] = router
    engines: Any = serve.deployment(name="engine", **engine_options)(Replica)
    gateway: Any = serve.deployment(name="gateway", ray_actor_options={"num_cpus": 0}, **DEPLOYMENT_OPTIONS)(Ingress)
    replicas = engines.bind(arguments.settings)
    application: serve.Application = gateway.bind(replicas, arguments.read_keys(), arguments.access)
    return application
