"""With this folder on PYTHONPATH, actors fail on requests whose `cache_salt` tells them to.

The salt is `RAISE IN THE ...` or `DIE IN THE ...`, with the actor's name in capitals.
"""

import os
import sys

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


if ACTOR == "tokenizer":
    from chairlift.engine.text.prompts import PromptEncoder

    plant(PromptEncoder, "encode", lambda _, task: bytes(task.options).decode("latin-1"))
elif ACTOR == "scheduler":
    from chairlift.engine.scheduling.scheduler import Scheduler

    plant(Scheduler, "add", lambda _, request, now: request.cache_salt)
elif ACTOR == "executor":
    from chairlift.engine.runner.grammars import Grammars
    from chairlift.engine.runner.model_runner import ModelRunner

    plant(ModelRunner, "launch", lambda _, step: [new.options.cache_salt for new in step.new_requests])
    plant(Grammars, "load", lambda _, message: message.sampling.unpacked[0].cache_salt)
elif ACTOR == "detokenizer":
    from chairlift.engine.text.streams import TextStream

    plant(TextStream, "push", lambda stream, *_: stream._options.cache_salt)
