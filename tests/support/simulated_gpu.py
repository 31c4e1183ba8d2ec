"""The real scheduler and model runner, on a device that runs ahead of the host under a simulated clock.

Its model writes texts that it is given. The default times are assumptions, for a 0.6B model on an H100, and not
measurements.
"""

import math
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

from chairlift.engine.encoded import Encoded, PackedRequest
from chairlift.engine.messages import Capacity
from chairlift.engine.protocol import Options
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.startup import decoder_runner
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings
from chairlift.kernels import fields
from chairlift.kernels.devices import Host
from chairlift.kernels.paging import BLOCK_SIZE

PAUSED_STEP = 8


@dataclass(frozen=True)
class Times:
    """In seconds."""

    step: float = 1.2e-3  # On the device,
    token: float = 2e-6
    free_tokens: int = 0  # That take no time, while the weights are being read.
    context_token: float = 38e-9
    prepare: float = 250e-6  # and on the host.
    prepare_row: float = 8e-6
    pause: float = 0.0  # The host takes this much longer to prepare step number PAUSED_STEP.


@dataclass(frozen=True)
class SimulatedDraftModel:
    times: Times
    acceptance: float


@dataclass
class Totals:
    all_seconds: float = 0.0
    longest_step: float = 0.0  # Of those without a prompt.
    # Over the steps in which every row decodes:
    steps: int = 0
    waits: int = 0  # Steps before which the host waited for the device.
    tokens: int = 0
    seconds: float = 0.0
    idle_seconds: float = 0.0


@dataclass
class SimulatedMark:
    device: "SimulatedGpu"
    time: float

    def query(self):
        return self.time <= self.device.now

    def synchronize(self):
        self.device.now = max(self.device.now, self.time)

    def elapsed_time(self, end_event):
        return 1e3 * (end_event.time - self.time)


class SimulatedGpu(Host):
    """The device and its kernels in one."""

    def __init__(self, runs_ahead):
        super().__init__()
        self.runs_ahead = runs_ahead
        self.acceptance = 1.0  # Of the model that ran last.
        self.dice = random.Random(0)
        self.device = self
        self.now = 0.0  # On the host.
        self.busy_until = 0.0
        self.unprepared_seconds = 0.0  # What the host has yet to spend before it copies the step's inputs.
        self.texts = {}  # By row.

    def mark(self):
        return SimulatedMark(self, max(self.now, self.busy_until))

    def stage(self, array):
        self.now += self.unprepared_seconds
        self.unprepared_seconds = 0.0
        return super().stage(array)

    def matrix(self, rows, width, dtype):
        return self.zeros((rows, width), dtype)

    def buckets(self, most_tokens):
        return [most_tokens]

    def record(self, operations):
        return lambda meanwhile=None: operations()

    def model(self, times, acceptance=1.0):
        def forward(embeddings, batch, *buffers):
            first_tokens = batch.spans[: batch.span_count, 0].numpy()
            context = int(batch.positions.numpy()[first_tokens].sum())
            tokens = max(0, batch.token_count.item() - times.free_tokens)
            seconds = times.step + times.token * tokens + times.context_token * context
            self.busy_until = max(self.now, self.busy_until) + seconds
            self.acceptance = acceptance
            if not self.runs_ahead:
                self.now = self.busy_until

        decoder = SimpleNamespace(embed=lambda batch, buffers: None, forward=forward)
        return SimpleNamespace(kernels=self, decoder=decoder, head=None, span_tokens=64, groups=[], lora=None)

    def sample(self, logits, batch, out):
        sample_at = batch.sample_at[: batch.sample_count].numpy()
        places = zip(batch.rows.numpy()[sample_at], batch.positions.numpy()[sample_at], strict=True)
        tokens = [self.texts[row][position + 1] for row, position in places]
        drawn = [token if self.dice.random() < self.acceptance else token + 1 for token in tokens]
        out.numpy()[: len(tokens), fields.TOKEN] = drawn
        out.numpy()[: len(tokens), fields.LOGPROB] = math.log(self.acceptance)


def simulate(requests, rows, times, speculate=True, draft_model=None, device="cuda"):
    """Serves pairs of a prompt and its output, with `rows` of them at once. As "cpu", the device does not run ahead."""
    gpu = SimulatedGpu(runs_ahead=device == "cuda")
    longest = max(len(prompt) + len(output) for prompt, output in requests) + BLOCK_SIZE
    limits = Settings("-").batch_limits(on_cpu=device == "cpu")
    capacity = Capacity(device, 100_000, BLOCK_SIZE, longest, *limits, can_draft=speculate)
    if draft_model:
        capacity.draft_cache = "paged"
        draft_model = gpu.model(draft_model.times, draft_model.acceptance)
    runner = decoder_runner(gpu.model(times), capacity, 32, Grammars(None), draft_model)
    runner.record([])
    scheduler = Scheduler(capacity, Settings("-"), lambda event, **fields: None)
    coming = deque(enumerate(requests))
    totals = Totals()
    waited = set()

    def submit():
        if coming:
            number, (prompt, output) = coming.popleft()
            scheduler.add(PackedRequest.pack(Encoded(number, 0, prompt, Options(max_tokens=len(output)))), gpu.now)

    def launch(step):
        for new in step.new_requests:
            prompt, output = requests[new.request]
            gpu.texts[new.row] = prompt + output
        gpu.unprepared_seconds = times.prepare + times.prepare_row * len(step.decodes)
        if step.number == PAUSED_STEP:
            gpu.unprepared_seconds += times.pause
        ready_unless_it_waits = gpu.now + gpu.unprepared_seconds
        runner.launch(step)
        if gpu.now > ready_unless_it_waits:
            waited.add(step.number)

    def commit(result):
        step = scheduler.in_flight[0].step
        generated = scheduler.commit(result, gpu.now)
        seconds = result.seconds + sum(each.seconds for each in result.draft_passes)
        if not step.chunks:
            totals.longest_step = max(totals.longest_step, seconds)
        if len(step.decodes) == rows:
            totals.steps += 1
            totals.waits += step.number in waited
            totals.tokens += sum(map(len, generated.tokens))
            totals.seconds += seconds + result.idle_seconds
            totals.idle_seconds += result.idle_seconds
        for _ in generated.finished:
            submit()

    for _ in range(rows):
        submit()
    while scheduler.in_flight or scheduler.due < math.inf:
        if step := scheduler.schedule(gpu.now):
            launch(step)
        elif results := runner.collect():
            for result in results:
                commit(result)
        else:
            gpu.now += times.step / 20
    totals.all_seconds = gpu.now
    return totals
