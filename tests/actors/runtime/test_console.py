import itertools
import json
import os
import pty

from chairlift.actors.runtime import logfile
from chairlift.actors.runtime.console import Console

HOSTILE = 'a b\n\x1b[2J\x9b"\u202e'


def test_a_terminal_gets_pairs_in_which_a_callers_id_stays_text():
    screen, terminal = pty.openpty()
    console = Console(with_requests=True, descriptor=terminal)
    console.print("request", request=7, outcome="stop", request_id=HOSTILE)
    console.flush()
    line = os.read(screen, 1000).decode().removesuffix("\r\n")
    start, _, id = line.partition(" request_id=")
    assert (start.split()[1:], json.loads(id)) == (["request", "request=7", "outcome=stop"], HOSTILE)
    assert line.isprintable()


def test_a_pipe_that_nobody_reads_holds_nobody_up_and_the_lost_lines_are_counted(monkeypatch):
    monkeypatch.setattr(logfile, "MAX_UNWRITTEN_LINES", 2000)
    reading, writing = os.pipe()
    console = Console(with_requests=True, descriptor=writing)
    for number in range(2500):
        console.print("request", request=number)
    console.flush()
    os.set_blocking(writing, False)
    os.write(writing, b'{"event": "a traceback would still fit"}\n')
    os.set_blocking(writing, True)
    console.print("restart")
    with os.fdopen(reading) as pipe:
        lines = list(itertools.takewhile(lambda line: line["event"] != "restart", map(json.loads, pipe)))
    printed = [line for line in lines if line["event"] == "request"]
    assert len(printed) + sum(line.get("count", 0) for line in lines) == 2500 > len(printed)
