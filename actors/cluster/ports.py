"""Keeps the gRPC port that Ray Serve opens in every replica off the interfaces that the cluster does not use."""

from typing import Any

import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica

EVERY_INTERFACE = "[::]:"


def bind_replica_port_to_node_address() -> None:
    """Call this in a deployment's constructor, since Ray binds the port just after it.

    Ray binds `[::]:0` and has no setting for that, so the function that it binds with is replaced. Other replicas
    reach the port at the node's address, which on one machine is 127.0.0.1.
    """
    replica.add_port_to_grpc_server = add_port_at_node_address  # type: ignore[attr-defined]


def add_port_at_node_address(server: Any, address: str) -> Any:
    if address.startswith(EVERY_INTERFACE):
        port = address.removeprefix(EVERY_INTERFACE)
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        address = build_address(host, port)
    return add_port_to_grpc_server(server, address)  # type: ignore[no-untyped-call]
