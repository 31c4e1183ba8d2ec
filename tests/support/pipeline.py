"""The frontend's, scheduler's and detokenizer's real logic, joined by queues that a test steps through and breaks."""

import itertools
from collections import defaultdict, deque

from msgspec import Raw, msgpack

from chairlift.engine.encoded import Encoded, OutputRules, PackedRequest, SharedOptionsTable
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import (
    AnyMessage,
    Capacity,
    Checked,
    DropGrammar,
    GrammarLoaded,
    LoadGrammar,
    StartDetokenizer,
    StepResult,
)
from chairlift.engine.protocol import Event, Generate, Options
from chairlift.engine.requests.dispatcher import Dispatcher
from chairlift.engine.requests.entry import Outbox
from chairlift.engine.requests.ledger import Ledger
from chairlift.engine.requests.quotas import Quotas
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.scheduling.service import SchedulerService
from chairlift.engine.settings import Settings
from chairlift.engine.text.detokenizer import Detokenizer

ACTORS = ("tokenizer", "scheduler", "executor", "detokenizer")
# A prompt that starts with one of these kills an actor.
KILLS_TOKENIZER, KILLS_AT_ADMISSION, KILLS_AT_THIRD_TOKEN, KILLS_DETOKENIZER = POISONS = range(1, 5)


class Crash(BaseException):
    """Stands for the death of a process, which no `except Exception` prevents."""


def next_token(history, choice):
    return ord("a") + hash((choice, *history)) % 4


class Pipeline:
    def __init__(self, vocabulary, rows=4, blocks=64, max_requests=10_000, **settings):
        self.capacity = Capacity("none", blocks, 4, 1000, rows, 32)
        self.settings = Settings("-", **settings)
        self.vocabulary = vocabulary
        self.log = []
        self.outbox = Outbox()
        self.ledger = Ledger(Quotas(max_requests, 10**6), self.outbox, itertools.count(1), self._write_log)
        self.dispatcher = Dispatcher(self.ledger, self.send)
        self.events = defaultdict(list)  # By the caller's address and the request's id.
        self.crashes = []
        self.computed_tokens = 0
        self.now = 0.0
        self.dead = set()
        self._marked = 0
        self._poisoned = set()
        table = SharedOptionsTable()
        self.encode = msgpack.Encoder(enc_hook=lambda options: options.data).encode
        self._decode = msgpack.Decoder(AnyMessage, dec_hook=lambda _, data: table.intern(data)).decode
        self._begin_epoch()

    def submit(self, caller, id, prompt, key="", **options):
        command = Generate(id, Raw(msgpack.encode(prompt)), Raw(msgpack.encode(options)), key=key)
        try:
            entry = self.ledger.open(caller, command, options.get("n", 1), light=id % 3 > 0)
        except RequestError as error:
            self.outbox.post(caller, error.as_event(id))
        else:
            self.dispatcher.add(entry)
            if prompt[0] == KILLS_DETOKENIZER:
                self._poisoned.update(entry.numbers)

    def send(self, name, message):
        self.send_encoded(name, self.encode(message))

    def send_encoded(self, name, frame):
        self.queues[name].append(frame)

    def turn(self, name):
        """Let the actor handle its next message, or restart it if it is dead."""
        self.now += 0.01
        if name in self.dead:
            self._restart(name)
            return
        message = self._decode(self.queues[name].popleft()) if self.queues[name] else None
        try:
            getattr(self, f"_{name}_turn")(message)
        except Crash:
            self.kill(name)

    def kill(self, name):
        if name in self.dead:
            return
        self.crashes.append(name)
        while name != "detokenizer" and self.queues["frontend"]:  # A detokenizer's last words may come late.
            self.dispatcher.handle(self._decode(self.queues["frontend"].popleft()))
        self.queues[name].clear()
        self.dead.add(name)
        if name == "tokenizer":
            self.dispatcher.tokenizer_lost()
        elif name == "detokenizer":
            self.dispatcher.detokenizer_lost(self._marked)
            self._marked = 0
        else:
            self.dispatcher.epoch_lost()
            self.dead = set(ACTORS)
            self.queues.clear()

    def round(self):
        for name in ("frontend", *ACTORS):
            for _ in range(len(self.queues[name]) or 1):
                self.turn(name)

    def run_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.round()
        raise AssertionError(f"It never happened. The last crashes: {self.crashes[-5:]}")

    def run_until_longer(self, items, more=1):
        length = len(items) + more
        self.run_until(lambda: len(items) >= length or not (self.ledger.entries or self.dead))

    def finish(self):
        self.run_until(lambda: not (self.ledger.entries or self.outbox.callers))
        for _ in range(10):
            self.round()

    def logged(self, name):
        return [fields for event, fields in self.log if event == name]

    def _write_log(self, event, **fields):
        self.log.append((event, fields))

    def _begin_epoch(self):
        self.queues = defaultdict(deque)
        self.dead = set()
        self.scheduler = Scheduler(self.capacity, self.settings, self._write_log)
        self._service = SchedulerService(self.scheduler, self, ["executor"], lambda number: None)
        self._rows = {}
        self.grammars = set()
        self._detokenizer = None
        self.dispatcher.open_epoch(self.capacity.longest_sequence)

    def _restart(self, name):
        if "scheduler" in self.dead:
            self._begin_epoch()
            return
        self.dead.remove(name)
        if name == "tokenizer":
            self.dispatcher.tokenizer_ready()
        else:  # It finds what was queued while it was away, but not what its predecessor had taken.
            self._detokenizer = None
            self.dispatcher.detokenizer_ready()

    def _frontend_turn(self, message):
        if message:
            self.dispatcher.handle(message)
            self.dispatcher.acknowledge()
        self.dispatcher.dispatch()
        while self.outbox.callers:
            caller = self.outbox.callers.pop()
            for event in msgpack.decode(msgpack.encode(caller.events), type=list[Event]):
                self.events[caller.address, event.id].append(event)
            caller.events.clear()

    def _tokenizer_turn(self, task):
        if task is None:
            return
        prompt = msgpack.decode(task.prompt)
        if prompt[0] == KILLS_TOKENIZER:
            raise Crash
        options = msgpack.decode(task.options, type=Options)
        rules = OutputRules(grammar=options.structured_outputs and options.structured_outputs["regex"])
        outputs = {choice: [] for choice in range(options.n)}
        encoded = Encoded(task.request, task.tenant, prompt, options, rules, outputs, task.key)
        self.send("frontend", Checked(PackedRequest.pack(encoded), task.prompt, task.options))

    def _scheduler_turn(self, message):
        if message:
            self._service.handle(message, self.now)
        self._service.send_steps(self.now)

    def _executor_turn(self, message):
        if isinstance(message, LoadGrammar):
            self.grammars.add(message.request)
            self.send("scheduler", GrammarLoaded(message.request))
        elif isinstance(message, DropGrammar):
            self.grammars.remove(message.request)
        elif message:
            self.send("scheduler", self._run_step(message))

    def _run_step(self, step):
        for new in step.new_requests:
            if new.tokens[0] == KILLS_AT_ADMISSION:
                raise Crash
            if new.rules.grammar:
                self.grammars.remove(new.request)
            self._rows[new.row] = new
        sampled = []
        for row, count in [(row, 1) for row in step.decodes] + step.chunks:
            state = self._rows[row]
            state.computed += count
            self.computed_tokens += count
            sampled.append([])
            if state.computed == len(state.tokens):
                if state.tokens[0] == KILLS_AT_THIRD_TOKEN and state.generated >= 2:
                    raise Crash
                sampled[-1].append(next_token(state.tokens, state.choice))
                state.tokens += sampled[-1]
                state.generated += 1
        return StepResult(step.number, sampled, 0.001, 0.0, 0.0)

    def _detokenizer_turn(self, message):
        if isinstance(message, StartDetokenizer):
            self._detokenizer = Detokenizer(message, self.vocabulary, self._write_log, self._mark)
        elif message and self._detokenizer:
            self._detokenizer.take(message)
        if self._detokenizer and (message or self._detokenizer.has_work):
            for _ in range(4):  # Less than all, so that some streams lag.
                if self._detokenizer.has_work:
                    self._detokenizer.work()
            self.send("frontend", self._detokenizer.flush())

    def _mark(self, number):
        self._marked = number
        if number in self._poisoned:
            raise Crash
