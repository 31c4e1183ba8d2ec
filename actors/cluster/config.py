"""Reads a Ray Serve config file, and checks Chairlift's part of it. Ray is not imported, so errors come quickly."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct

from chairlift.actors.runtime.keys import Keys, is_loopback, read_keys
from chairlift.engine.errors import StartError
from chairlift.engine.settings import DEFAULT_HOST, AllSettings, ServerSettings
from chairlift.engine.vllm_flags import UnusedFlags
from chairlift.engine.weights.text_files import read_text

IMPORT_PATH = "chairlift.actors.cluster.app:build"
ACCESS_SETTINGS = ("keys", "api_key", "allow_keyless", "allowed_origins")
PATH_SETTINGS = ("model", "models", "draft_model", "mmproj", "lora_modules", "keys", "chat_template", "log")
HOME_PREFIX = re.compile(r"(^|(?<==))~/")  # `~/` at the start, or after the `=` of an adapter's NAME=PATH.


@dataclass(frozen=True)
class AppArguments:
    """The `args` of one application."""

    settings: dict[str, Any]  # For each replica's engine.
    access: ServerSettings  # For the gateway, which takes its keys and allowed origins from here.
    prefix_routing: bool

    @classmethod
    def checked(cls, args: dict[str, Any]) -> "AppArguments":
        settings = UnusedFlags().keep_ours(args)
        prefix_routing = settings.pop("prefix_routing", True)
        if not isinstance(prefix_routing, bool):
            raise StartError("Bad setting: prefix_routing is true or false.")
        engine_settings = {name: value for name, value in settings.items() if name not in ACCESS_SETTINGS}
        checked = AllSettings.checked(**settings)
        server = checked.server
        if server.ssl_certfile or server.root_path:
            raise StartError("In a cluster, Ray serves HTTP. Set TLS in http_options, and a prefix in route_prefix.")
        engine_settings |= {"log_requests": server.log_requests, "share_outputs": checked.common.share_outputs}
        return cls(engine_settings, server, prefix_routing)

    def read_keys(self) -> Keys | None:
        return read_keys(self.access.keys, self.access.api_key)


class Application(Struct):
    import_path: str
    args: dict[str, Any] = {}


class HttpOptions(Struct):
    host: str = DEFAULT_HOST  # Ray's own default is every interface.


class GrpcOptions(Struct):
    grpc_servicer_functions: list[str] = []


class CheckedFields(Struct):
    """The fields that are checked here. Ray checks the rest."""

    applications: Annotated[list[Application], Meta(min_length=1)]
    http_options: HttpOptions = msgspec.field(default_factory=HttpOptions)
    grpc_options: GrpcOptions = msgspec.field(default_factory=GrpcOptions)


def read_config(path: Path, local: bool) -> dict[str, Any]:
    """The config to deploy. `local` means that Ray runs only on this machine, so the config's paths are local."""
    try:
        config: dict[str, Any] = yaml.safe_load(read_text(path))
        fields = msgspec.convert(config, CheckedFields)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        mark = getattr(error, "problem_mark", None)  # PyYAML's own message quotes the line, which may hold a secret.
        problem = f"its YAML is not valid at line {mark.line + 1}" if mark else " ".join(str(error).split())
        raise StartError(f"{path} is not a Ray Serve config: {problem}") from None
    try:
        check_fields(fields, local)
    except StartError as error:
        raise StartError(f"{path}: {error}") from None

    config.setdefault("http_options", {})["host"] = fields.http_options.host
    if local:
        for application in config["applications"]:
            for name in application["args"].keys() & PATH_SETTINGS:
                application["args"][name] = with_home_expanded(application["args"][name])
    return config


def check_fields(fields: CheckedFields, is_local: bool) -> None:
    if fields.grpc_options.grpc_servicer_functions:
        raise StartError("Chairlift has no gRPC API, and Ray's gRPC proxy listens everywhere. Remove grpc_options.")
    host = fields.http_options.host
    for application in fields.applications:
        if application.import_path != IMPORT_PATH:
            raise StartError(f"Each import_path must be {IMPORT_PATH}. Run other applications with Ray's `serve run`.")
        arguments = AppArguments.checked(application.args)
        if not (arguments.access.may_listen_beyond_loopback or is_loopback(host)):
            advice = "Make one with `chairlift keys FILE`, and add `keys: FILE` to the application's args."
            raise StartError(f"Listening on {host}, beyond loopback, needs a key. {advice}")
        if is_local:
            arguments.read_keys()


def with_home_expanded(value: Any) -> Any:
    """We start a local Ray with a different HOME, so `~` has to be expanded before Ray reads the config."""
    match value:
        case str():
            return HOME_PREFIX.sub(lambda _: f"{Path.home()}/", value)
        case list():
            return [with_home_expanded(item) for item in value]
        case dict():
            return {name: with_home_expanded(item) for name, item in value.items()}
    return value
