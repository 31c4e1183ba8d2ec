"""The grammar of tool calls, for any syntax."""

import functools

from chairlift.engine.text.structured.lark import ANY_TEXT, SPACE, LarkWriter, either, literal
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.syntaxes import CallSyntax


class CallGrammar:
    def __init__(self, syntax: CallSyntax, tools: dict[str, Schema], several: bool, lark: LarkWriter) -> None:
        self._syntax = syntax
        self._tools = tools
        self._several = several and not syntax.whole_answer
        self._lark = lark

    def required(self) -> str:
        """An answer that is one call or more."""
        return f"{self._marked} {self._more}"

    def optional(self) -> str:
        """Free text, until a call begins. From there on, only calls."""
        syntax, lark = self._syntax, self._lark
        if syntax.whole_answer:
            heads = either(literal(f'{syntax.body.opening}{name}"') for name in self._tools)
            return f"{lark.terminal(f'{ANY_TEXT} & ~({heads} {ANY_TEXT})')} | {self._marked}"
        options = [ANY_TEXT]
        if syntax.start:
            options.append(f"{lark.text_through(syntax.start)} {self._after_start} {self._more}")
        if syntax.start_is_optional:
            ending = f"({self._end})?" if syntax.end else ""
            options.append(f"{lark.text_through(syntax.body.opening)} {self._call(opened=True)} {ending} {self._more}")
        return " | ".join(options)

    def _call(self, opened: bool = False) -> str:
        body = self._syntax.body
        return self._lark.rule(either(body.grammar(*tool, self._lark, opened) for tool in self._tools.items()))

    @property
    def _end(self) -> str:
        return f"{SPACE} {self._lark.text(self._syntax.end)}" if self._syntax.end else ""

    @functools.cached_property
    def _after_start(self) -> str:
        call = self._call()
        forms = {"single": call, "list": f'"[" {call} (", " {call})* "]"' if self._several else f'"[" {call} "]"'}
        space = SPACE if self._syntax.triggers and self._syntax.start else ""
        return self._lark.rule(f"{space} {either(forms[form] for form in self._syntax.forms)} {self._end}")

    @property
    def _marked(self) -> str:
        start = self._syntax.start
        if self._syntax.whole_answer:
            return f"{self._lark.text(start)}? {self._after_start}" if self._lark.is_token(start) else self._after_start
        return f"{self._lark.text(start)} {self._after_start}" if start else self._after_start

    @property
    def _more(self) -> str:
        return f"({SPACE} {self._marked})*" if self._several else ""
