"""Finds the tool calls in a streamed answer, for any model's call syntax. Text that is not a valid call stays text.

Each parser is a generator (a `Scan`) that yields when `scanner` needs more text, and reports its finds to `sink`.
"""

from chairlift.engine.text.scanner import Scan, Scanner
from chairlift.engine.text.syntaxes import CallSyntax
from chairlift.engine.text.tool_calls.interface import CallSink


def parse_answer(syntax: CallSyntax, scanner: Scanner, sink: CallSink) -> Scan[None]:
    if syntax.call_is_whole_answer:
        while (yield from parse_calls(syntax, scanner, sink)):
            yield from scanner.accept(";")
    else:
        while (yield from scanner.until(syntax.triggers, sink.text)):
            yield from parse_calls(syntax, scanner, sink)
    yield from scanner.rest(sink.text)


def parse_calls(syntax: CallSyntax, scanner: Scanner, sink: CallSink) -> Scan[bool]:
    """Parse the call, or the list of calls, between markers such as `<tool_call>`. False if it is only text."""
    scanner.start_recording()  # If this turns out not to be a call, what was consumed is given back as text.
    yield from scanner.accept(syntax.start)
    is_list = "list" in syntax.forms and (yield from scanner.accept("["))
    while (yield from syntax.body.parse(scanner, sink)):
        scanner.start_recording()
        if is_list and (yield from scanner.accept(",")):
            continue
        scanner.stop_recording()
        if is_list:
            yield from scanner.accept("]")
        yield from scanner.accept(syntax.end)
        yield from scanner.skip_space()
        return True
    text = scanner.stop_recording()
    if sink.is_truncated and not scanner.peek(scanner.unread_count).strip() and began_call(syntax, text, sink):
        scanner.take(scanner.unread_count)  # The output was cut off before the call's arguments, so drop the call.
    else:
        sink.text(text)
    return False


def began_call(syntax: CallSyntax, text: str, sink: CallSink) -> bool:
    """Whether the text is surely the start of a call: it has a start marker, or it names one of the tools."""
    if not syntax.call_is_whole_answer:
        return True
    return text.lstrip().startswith((syntax.start, *(f'{syntax.body.opening}{name}"' for name in sink.tools)))
