"""With this folder on PYTHONPATH, an executor dies when it is given a prompt that starts with `POISON`."""

import os
import sys

if sys.orig_argv[-2:-1] == ["executor"]:
    from chairlift.engine.model.runner import Runner

    def launch(self, step, original=Runner.launch):
        if any(admission.tokens[1:7] == list(b"POISON") for admission in step.admissions):
            os._exit(9)
        return original(self, step)

    Runner.launch = launch
