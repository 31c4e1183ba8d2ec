"""`chairlift serve`. Its flags follow vLLM's rules and not Typer's, so `config.py` reads them."""

import os
import sys

import typer
import uvloop

from chairlift.actors.frontend import actor as frontend
from chairlift.bin.config import Config
from chairlift.bin.flags import MODEL_FORMS
from chairlift.bin.setting_table import help_rows
from chairlift.bin.terminal import printable
from chairlift.engine.protocol import EngineInfo
from chairlift.engine.settings import FIELDS

SOURCES_HELP = (
    "A setting comes from its flag, else from its variable, such as CHAIRLIFT_MAX_NUM_SEQS, else from the config file. "
    "The flags of `vllm serve` are translated, ignored with a note, or refused."
)
OTHER_FLAGS = [
    ("--config FILE", "A YAML file of settings, with the flags' names as its keys."),
    ("--http HOST:PORT", "Short for --host and --port."),
]


def serve(context: typer.Context) -> None:
    """Serve models until Ctrl-C. SIGTERM lets live requests finish first, and SIGHUP reloads the settings."""
    words = context.args
    if "-h" in words or any(word.startswith("--help") for word in words):
        print_help(context)
        return
    config = Config.read(words, os.environ)
    settings = config.settings()
    os.environ.update(config.hub_variables)
    for note in dict.fromkeys(config.notes):
        print(printable(note), file=sys.stderr)
    uvloop.run(frontend.serve(settings, lambda: Config.read(words, os.environ).settings(), announce))


def print_help(context: typer.Context) -> None:
    page = context.make_formatter()
    page.write_usage(context.command_path, "MODEL... [OPTIONS]")
    page.write_paragraph()
    with page.indentation():
        page.write_text(f"{serve.__doc__}\n\nA MODEL is {MODEL_FORMS}.\n\n{SOURCES_HELP}")
    with page.section("Options"):
        page.write_dl([*OTHER_FLAGS, *help_rows(FIELDS)])
    print(page.getvalue(), end="")


def announce(addresses: frontend.Addresses, infos: list[EngineInfo]) -> None:
    places = [addresses.public]
    if addresses.url:
        places.append(f"{addresses.url}/v1")
    lines = [f"Ready on {' and '.join(places)}"]
    for info in infos:
        cache = f", {info.kv_cache_tokens:,} in the KV cache" if info.kv_cache_tokens else ""
        lines += [
            f"  model    {info.model}, on {info.device}",
            f"  kernels  {info.kernels or 'none'}",
            f"  context  {info.max_model_len:,} tokens a request{cache}",
        ]
    lines.append(f"  log      {infos[0].log}")
    print(printable("\n".join(lines)), flush=True)
