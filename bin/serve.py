"""`chairlift serve`"""

from typing import Annotated

import typer
import uvloop

from chairlift.actors.frontend import actor as frontend
from chairlift.bin.flags import Flags, engine_flags
from chairlift.bin.terminal import printable
from chairlift.engine.protocol import EngineInfo
from chairlift.engine.settings import DEFAULT_ENDPOINT, Settings


@engine_flags
def serve(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.", show_default=False)],
    bind: Annotated[str, typer.Option(help="The ZeroMQ address to listen on.")] = DEFAULT_ENDPOINT,
    http: Annotated[str | None, typer.Option(help="Also serve the OpenAI API here, as in 127.0.0.1:8000.")] = None,
    keys: Annotated[str | None, typer.Option(help="Require a key from this file, made by `chairlift keys`.")] = None,
    *,
    engine: Flags,
) -> None:
    """Run an engine until Ctrl-C. SIGTERM lets live requests finish first."""
    uvloop.run(frontend.serve(Settings.checked(model=model, bind=bind, http=http, keys=keys, **engine), announce))


def announce(addresses: frontend.Addresses, info: EngineInfo) -> None:
    lines = [
        f"Ready on {addresses.public}" + (f" and {addresses.url}/v1" if addresses.url else ""),
        f"  model    {info.model}, on {info.device}",
        f"  kernels  {info.kernels or 'none'}",
        f"  context  {info.max_model_len:,} tokens a request, {info.kv_cache_tokens:,} in the KV cache",
        f"  log      {info.log}",
    ]
    print(printable("\n".join(lines)), flush=True)
