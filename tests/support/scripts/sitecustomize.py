"""With this folder on PYTHONPATH, a model writes what `tests/support/scripted.py` has queued for it.

The executor is given a grammar of exactly that text. The prompt, the cache and the parsers work as they always do.
"""

import json
import os
import sys
from pathlib import Path

if sys.orig_argv[-2:-1] == ["tokenizer"]:
    from msgspec import structs

    from chairlift.engine.encoded import OutputRules, PackedRequest, SharedOptions

    pack = PackedRequest.pack

    def pack_with_script(encoded, *arguments):
        packed = pack(encoded, *arguments)
        queue = Path(os.environ["CHAIRLIFT_TEST_SCRIPT"])
        grammars = json.loads(queue.read_text())
        if not grammars:
            return packed
        queue.write_text(json.dumps(grammars[1:]))
        options, _ = packed.sampling.unpacked
        sampling = SharedOptions.pack(options, OutputRules(encoded.rules.eos_token_ids, grammars[0]))
        return structs.replace(packed, sampling=sampling, has_grammar=True)

    PackedRequest.pack = pack_with_script
