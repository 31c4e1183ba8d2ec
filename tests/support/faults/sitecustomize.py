"""With this folder on PYTHONPATH, actors fail on requests whose `cache_salt` tells them to.

The salt is `RAISE IN THE ...` or `DIE IN THE ...`, with the actor's name in capitals.

If FAULT_SWITCHES names a folder, these faults are on while it holds a file of their name:
- `no-room`: the frontend sees no free memory, so a reload cannot start a second engine beside the first.
- `slow-adapters`: an executor that reads an adapter waits.
- `slow-start`: a new executor waits before it loads the weights.
- `hang-up`: `serve` gets SIGHUP as it begins to import our package.
"""

import os
import signal
import sys
import time
from pathlib import Path

ACTOR = sys.orig_argv[-2] if len(sys.orig_argv) > 1 else ""


def plant(owner, method, salts_of):
    original = getattr(owner, method)

    def faulty(self, *arguments):
        salts = salts_of(self, *arguments)
        if f"DIE IN THE {ACTOR.upper()}" in salts:
            os._exit(9)
        if f"RAISE IN THE {ACTOR.upper()}" in salts:
            raise IndexError
        return original(self, *arguments)

    setattr(owner, method, faulty)


def is_on(switch):
    return "FAULT_SWITCHES" in os.environ and Path(os.environ["FAULT_SWITCHES"], switch).exists()


def delay(owner, function, switch):
    original = getattr(owner, function)

    def delayed(*arguments, **keywords):
        while is_on(switch):
            Path(os.environ["FAULT_SWITCHES"], f"{switch}.reached").touch()
            time.sleep(0.02)
        return original(*arguments, **keywords)

    setattr(owner, function, delayed)


def hang_up_at_import(event, arguments):
    if event == "import" and arguments[0] == "chairlift":
        os.kill(os.getpid(), signal.SIGHUP)


if "serve" in sys.orig_argv:
    import psutil

    real_memory = psutil.virtual_memory
    psutil.virtual_memory = lambda: real_memory()._replace(available=0) if is_on("no-room") else real_memory()
    if is_on("hang-up"):
        sys.addaudithook(hang_up_at_import)
elif ACTOR == "tokenizer":
    from chairlift.engine.text.prompts import PromptEncoder

    plant(PromptEncoder, "encode", lambda _, task: bytes(task.options).decode("latin-1"))
elif ACTOR == "scheduler":
    from chairlift.engine.scheduling.scheduler import Scheduler

    plant(Scheduler, "add", lambda _, request, now: request.cache_salt)
elif ACTOR == "executor":
    from chairlift.engine.model.lora import LoraSlots
    from chairlift.engine.runner import startup
    from chairlift.engine.runner.grammars import Grammars
    from chairlift.engine.runner.model_runner import ModelRunner

    plant(ModelRunner, "launch", lambda _, step: [new.options.cache_salt for new in step.new_requests])
    plant(Grammars, "load", lambda _, message: message.sampling.unpacked[0].cache_salt)
    delay(LoraSlots, "hold", "slow-adapters")
    delay(startup, "load_model", "slow-start")
elif ACTOR == "detokenizer":
    from chairlift.engine.text.streams import TextStream

    plant(TextStream, "push", lambda stream, *_: stream._options.cache_salt)
