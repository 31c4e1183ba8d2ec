"""`chairlift serve`. Its flags follow vLLM's rules and not Typer's, so `config.py` reads them."""

import os
from typing import Any

import typer
import uvloop
from typer.core import TyperCommand

from chairlift.actors.frontend import actor as frontend
from chairlift.bin.config import Config
from chairlift.bin.flags import MODEL_FORMS
from chairlift.bin.setting_table import help_rows
from chairlift.bin.terminal import printable, say
from chairlift.engine.protocol import EngineInfo
from chairlift.engine.settings import FIELDS

HELP = f"""Serve models until Ctrl-C. SIGTERM lets live requests finish first, and SIGHUP reloads the settings.

A MODEL is {MODEL_FORMS}.

A setting comes from its flag, else from its variable, such as CHAIRLIFT_MAX_NUM_SEQS, else from the config file.
The flags of `vllm serve` are translated, ignored with a note, or refused."""
OTHER_FLAGS = [
    ("--config FILE", "A YAML file of settings, with the flags' names as its keys."),
    ("--http HOST:PORT", "Short for --host and --port."),
]


class ServeCommand(TyperCommand):
    """Hides every argument but --help from Typer, and leaves the arguments in `context.obj` for `Config` to read."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.obj = args
        return super().parse_args(ctx, ["--help" for word in args if word == "-h" or word.startswith("--help")])

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write_usage(ctx.command_path, "MODEL... [OPTIONS]")
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(HELP)
        with formatter.section("Options"):
            formatter.write_dl([*OTHER_FLAGS, *help_rows(FIELDS)])


def serve(context: typer.Context) -> None:
    """Serve models until Ctrl-C."""
    config = Config.read(context.obj, os.environ)
    settings = config.settings()
    os.environ.update(config.hub_variables)
    for note in dict.fromkeys(config.notes):
        say(note)
    uvloop.run(frontend.serve(settings, lambda: Config.read(context.obj, os.environ).settings(), announce))


def announce(addresses: frontend.Addresses, infos: list[EngineInfo]) -> None:
    endpoints = [addresses.public]
    if addresses.url:
        endpoints.append(f"{addresses.url}/v1")
    lines = [f"Ready on {' and '.join(endpoints)}"]
    for info in infos:
        cache = f", {info.kv_cache_tokens:,} in the KV cache" if info.kv_cache_tokens else ""
        lines += [
            f"  model    {info.model}, on {info.device}",
            f"  kernels  {info.kernels or 'none'}",
            f"  context  {info.max_model_len:,} tokens a request{cache}",
        ]
    lines += [f"  disk     {cache}" for cache in dict.fromkeys(info.disk_cache for info in infos) if cache]
    lines.append(f"  log      {infos[0].log}")
    print(printable("\n".join(lines)), flush=True)
