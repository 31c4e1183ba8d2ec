"""With this folder on PYTHONPATH, an executor dies on a prompt that starts with `POISON`.

The text actors raise on a request that names them.
"""

import os
import sys

if sys.orig_argv[-2:-1] == ["executor"]:
    from chairlift.engine.runner.model_runner import ModelRunner

    def launch(self, step, original=ModelRunner.launch):
        if any(admission.tokens[1:7] == list(b"POISON") for admission in step.new_requests):
            os._exit(9)
        return original(self, step)

    ModelRunner.launch = launch

if sys.orig_argv[-2:-1] in (["tokenizer"], ["detokenizer"]):
    from chairlift.engine.text.prompts import PromptEncoder
    from chairlift.engine.text.streams import TextStream

    def encode(self, submit, original=PromptEncoder.encode):
        if b"IN THE TOKENIZER" in bytes(submit.prompt):
            raise IndexError
        return original(self, submit)

    def push(self, *arguments, original=TextStream.push):
        if self._options.cache_salt == "IN THE DETOKENIZER":
            raise IndexError
        return original(self, *arguments)

    PromptEncoder.encode = encode
    TextStream.push = push
