"""Finds the tools whose schemas are faulty. An agent sends the same tools at every turn, so the results are cached."""

import hashlib
import json

import llguidance

from chairlift.engine.errors import RequestError, first_line
from chairlift.engine.lru_cache import LruCache
from chairlift.engine.text.limits import GrammarTooLarge, TimeLimit
from chairlift.engine.text.structured.lark import LarkWriter
from chairlift.engine.text.structured.schemas import SCHEMA_FAULTS, Schema
from chairlift.engine.text.structured.validation import Validator
from chairlift.engine.text.syntaxes import CALL_SYNTAXES
from chairlift.engine.text.tool_calls.tools import CallableTools

CACHE_BYTES = 8 << 20
DUMMY_TOOL_NAME = "name"


class ToolSchemaChecker:
    def __init__(self) -> None:
        self._faults: LruCache[str] = LruCache(CACHE_BYTES, size_of=len)

    def valid_schemas(self, tools: CallableTools, call_syntax: str, time_limit: TimeLimit) -> dict[str, Schema]:
        """The valid schemas, by tool name. `call_syntax` names the model's tool call format in CALL_SYNTAXES.

        A faulty schema raises only if a call is required or its tool is strict.
        """
        schemas = {}
        for function in tools.functions:
            time_limit.check()
            fault = self._fault_in(function.schema, call_syntax)
            if not fault:
                schemas[function.name] = function.schema
            elif tools.required or function.strict:
                raise RequestError.invalid("tools", f"the schema of {function.name} is not valid: {fault}")
            else:
                schemas.pop(function.name, None)  # Drop any earlier tool of this name: the last one counts.
        return schemas

    def _fault_in(self, schema: Schema, call_syntax: str) -> str:
        try:
            digest = hashlib.sha256(json.dumps(schema.root).encode()).digest()
        except SCHEMA_FAULTS as error:
            return first_line(error)
        return self._faults.get((digest, call_syntax), lambda: find_fault(schema, call_syntax))


def find_fault(schema: Schema, call_syntax: str) -> str:
    """The schema's fault, or an empty string."""
    # The result is cached, so it must not depend on how much of the request's own time limit is left.
    lark = LarkWriter({}, TimeLimit.for_schemas("tools"))
    try:
        Validator(schema)
        schema.resolve(schema.root)
        grammar = lark.grammar(CALL_SYNTAXES[call_syntax].body.grammar(DUMMY_TOOL_NAME, schema, lark))
    except GrammarTooLarge:
        return ""  # The schema is not faulty: a call can run without a grammar, and be validated at the end.
    except SCHEMA_FAULTS as error:
        return first_line(error)
    return first_line(llguidance.LLMatcher.validate_grammar(grammar))
