"""The grammar of tool calls, for any syntax (a model family's way to write calls). Methods return Lark expressions."""

import functools

from chairlift.engine.text.structured.lark import ANY_TEXT, LarkWriter, either, literal
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.syntaxes import CallSyntax

OPTIONAL_SPACE = r"/[ \n]{1,2}/?"


class CallGrammar:
    def __init__(self, syntax: CallSyntax, tools: dict[str, Schema], allows_several: bool, lark: LarkWriter) -> None:
        self._syntax = syntax
        self._tools = tools
        self._allows_several = allows_several and not syntax.call_is_whole_answer
        self._lark = lark

    def required(self) -> str:
        """An answer that consists of one or more calls."""
        return f"{self._calls_in_markers()} {self._further_calls()}"

    def optional(self) -> str:
        """Free text, until a call begins. From there on, only calls."""
        syntax = self._syntax
        lark = self._lark
        if syntax.call_is_whole_answer:
            call_openings = either(literal(f'{syntax.body.opening}{name}"') for name in self._tools)
            text_without_call = lark.terminal(f"{ANY_TEXT} & ~({call_openings} {ANY_TEXT})")
            return f"{text_without_call} | {self._calls_in_markers()}"
        alternatives = [ANY_TEXT]
        if syntax.start:
            alternatives.append(f"{lark.text_through(syntax.start)} {self._after_start} {self._further_calls()}")
        if syntax.start_is_optional:  # A call may also begin at `opening`, the fixed text before the tool's name.
            call = f"{lark.text_through(syntax.body.opening)} {self._body(skip_opening=True)}"
            ending = f"({self._end()})?" if syntax.end else ""
            alternatives.append(f"{call} {ending} {self._further_calls()}")
        return " | ".join(alternatives)

    def _body(self, skip_opening: bool = False) -> str:
        """A call of any one tool, without the start and end markers, such as `<tool_call>`, around it."""
        body = self._syntax.body
        alternatives = [body.grammar(name, schema, self._lark, skip_opening) for name, schema in self._tools.items()]
        return self._lark.rule(either(alternatives))

    def _end(self) -> str:
        return f"{OPTIONAL_SPACE} {self._lark.text(self._syntax.end)}" if self._syntax.end else ""

    @functools.cached_property
    def _after_start(self) -> str:
        """What follows the start marker, up to and including the end marker."""
        syntax = self._syntax
        body = self._body()
        listed = f'{body} (", " {body})*' if self._allows_several else body
        forms = {"single": body, "list": f'"[" {listed} "]"'}
        padding = OPTIONAL_SPACE if syntax.start and not syntax.call_is_whole_answer else ""
        return self._lark.rule(f"{padding} {either(forms[form] for form in syntax.forms)} {self._end()}")

    def _calls_in_markers(self) -> str:
        """The start and end markers, and the call or list of calls between them."""
        start = self._syntax.start
        if self._syntax.call_is_whole_answer and self._lark.is_token(start):
            return f"{self._lark.text(start)}? {self._after_start}"
        if self._syntax.call_is_whole_answer or not start:
            return self._after_start
        return f"{self._lark.text(start)} {self._after_start}"

    def _further_calls(self) -> str:
        return f"({OPTIONAL_SPACE} {self._calls_in_markers()})*" if self._allows_several else ""
