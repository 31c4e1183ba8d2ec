"""The flags that several commands share. Their types come from the structs that they fill."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import typer

from chairlift.actors.client.clients import Client
from chairlift.actors.client.launch import launch
from chairlift.engine.errors import ChairliftError
from chairlift.engine.protocol import Options
from chairlift.engine.settings import DEFAULT_ENDPOINT, Settings

Command = Callable[..., None]
Flags = dict[str, Any]

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Connect = Annotated[str | None, typer.Option(help=f"A running engine. Default: {DEFAULT_ENDPOINT}.")]
Model = Annotated[str | None, typer.Option(help="Start an engine on this Hugging Face name or folder instead.")]

ENGINE_HELP = {
    "revision": "A branch, tag or commit of the model.",
    "served_model_name": "The name that clients are told.",
    "chat_template": "A Jinja file to use instead of the model's template.",
    "tool_call_parser": "The syntax of tool calls. Default: the one that the chat template writes, else hermes.",
    "reasoning_parser": "The markers around thinking. Default: the ones that the chat template has.",
    "log": "Append the JSON log to this file. Default: a new one in ~/.local/state/chairlift.",
    "device": "Default: cuda if there is a GPU, else cpu. The last two are for tests and benchmarks.",
    "dtype": "The weights' format. On a CPU, float32 makes every product float32. Default: the checkpoint's.",
    "quantize": "Keep the weights in 8 bits. Default: off.",
    "kv_cache_dtype": "fp8 halves the KV cache on a GPU, and costs some accuracy. Default: auto.",
    "tensor_parallel_size": "Split the model over this many GPUs, or CPU processes. Default: 1.",
    "threads": "Threads for the CPU kernels. Default: the usable physical cores.",
    "gpu_memory_utilization": "The share of the GPU's memory to fill. Default: 0.9.",
    "max_model_len": "The most tokens in a prompt and its answer. Default: the model's limit.",
    "max_num_seqs": "The most requests in a step. Default: 64 on a CPU, 256 on a GPU.",
    "max_num_batched_tokens": "The most tokens in a step. Default: 512 on a CPU, 4096 on a GPU.",
    "kv_cache_tokens": "The size of the KV cache. Default: from the free memory.",
    "prefix_cache": "Reuse the cache for prompts that start alike. Default: on.",
    "policy": "Which waiting request goes next. Default: fair.",
    "target_gap_ms": "The longest step while streams run. Default: 100, or 2.5 decode-only steps if that is longer.",
    "speculate": "Draft tokens from each request's own text. On a CPU it never changes an answer. Default: on.",
    "max_queued_requests": "Live requests, past which more are refused. A tenant gets half. Default: 16384.",
    "max_queued_tokens": "The same for their prompt tokens. Default: 8000000.",
    "hang_seconds": "Replace an actor that gives no sign of life for this long. Default: 10.",
    "drain_seconds": "How long live requests may go on after SIGTERM. Default: 30.",
}
SAMPLING_HELP = {
    "max_tokens": "Default: until the end token or the context limit.",
    "temperature": "0 is greedy. Default: the model's, else 1.",
    "top_k": "Keep this many of the likeliest tokens.",
    "top_p": "Keep the likeliest tokens up to this total probability.",
    "min_p": "Keep the tokens with at least this share of the best one's probability.",
    "repetition_penalty": "Above 1, tokens that have occurred become less likely.",
    "seed": "Default: a random one.",
    "stop": "End at this text. Can be repeated.",
    "ignore_eos": "Go on past the model's end token.",
}


def plain_type(hint: Any) -> Any:
    if get_origin(hint) in (Union, UnionType):
        hint = next(member for member in get_args(hint) if member is not NoneType)
    return list[get_args(hint)[0]] if get_origin(hint) is tuple else hint  # type: ignore[misc]


def flag_group(parameter: str, struct: type, helps: dict[str, str], title: str) -> Callable[[Command], Command]:
    """A decorator that replaces one parameter by a flag for each field. The command gets those that were given."""
    hints = get_type_hints(struct)
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=typer.Option(None, help=text, rich_help_panel=title, show_default=False),
            annotation=plain_type(hints[name]) | None,
        )
        for name, text in helps.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            given = {name: value for name in helps if (value := values.pop(name)) not in (None, [])}
            command(**values, **{parameter: given})

        kept = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        wrapper.__signature__ = inspect.Signature([*kept, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in (*kept, *added)}
        return wrapper

    return decorate


engine_flags = flag_group("engine", Settings, ENGINE_HELP, "Engine")
sampling_flags = flag_group("sampling", Options, SAMPLING_HELP, "Sampling")


@contextlib.contextmanager
def open_client(connect: str | None, model: str | None, engine: Flags) -> Iterator[Client]:
    if model and connect:
        raise ChairliftError("Give --connect for a running engine or --model to start one, not both.")
    if engine and not model:
        raise ChairliftError(f"--{next(iter(engine)).replace('_', '-')} sets up a new engine, so it needs --model.")
    with launch(model, **engine) if model else Client(connect or DEFAULT_ENDPOINT) as client:
        yield client
