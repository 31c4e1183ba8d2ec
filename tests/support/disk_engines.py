"""A `LocalEngine` with the prefix cache on disk. Its commands go through the real service, threads and files."""

import contextlib
import math
import queue
import threading
from unittest import mock

import torch
from msgspec import structs

from chairlift.engine.disk_cache.folder import PAGE_BYTES
from chairlift.engine.disk_cache.location import cache_location
from chairlift.engine.disk_cache.searcher import DiskSearcher
from chairlift.engine.disk_cache.weight_hashes import WeightHasher, weight_versions
from chairlift.engine.disk_messages import DiskCommand
from chairlift.engine.encoded import Encoded, PackedRequest
from chairlift.engine.messages import AdapterLoaded, ImageLoaded, LoadAdapter, LoadImage, Step, StepResult
from chairlift.engine.protocol import Options
from chairlift.engine.runner.disk.recipe import cached_checkpoints, make_recipe
from chairlift.engine.runner.disk.transfers import BlockTransfers
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.scheduling.sequence import Sequence
from chairlift.engine.scheduling.service import SchedulerService
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.support.engines import LocalEngine

PATIENCE_SECONDS = 60
# With these, a busy machine cannot make the engine give a search or a read up.
PATIENT = {
    "chairlift.engine.disk_cache.searcher.SEARCH_SECONDS": PATIENCE_SECONDS,
    "chairlift.engine.runner.disk.reader.MAX_LAG_SECONDS": PATIENCE_SECONDS,
}
STALE_BYTE = 0x3C  # A restart fills the caches with this byte, which makes a finite number in every format.


@contextlib.contextmanager
def always_using_the_disk():
    """Even a prefix of one block is stored and read, whatever that costs."""
    package = "chairlift.engine.scheduling.disk"
    limits = {f"{package}.reads.MIN_PREFIX_TOKENS": 32, f"{package}.writes.MIN_PREFIX_TOKENS": 32}
    with contextlib.ExitStack() as stack:
        for name, value in (PATIENT | limits | {f"{package}.costs.BREAK_EVEN_BYTES_PER_SECOND": math.inf}).items():
            stack.enter_context(mock.patch(name, value))
        stack.enter_context(mock.patch.object(DiskEngine, "seconds_per_token", 1.0))
        yield


class DiskEngine(LocalEngine):
    """By default it uses the folder that `conftest.py` gives each test."""

    seconds_per_token = 2e-4  # The pretended cost of computing, which decides whether the disk is used.

    def __init__(self, folder, **settings):
        super().__init__(folder, **settings)
        self._capacity = self.scheduler._capacity
        self._settings = Settings.checked(model=folder, **{"target_gap_ms": 1e9} | settings)
        self.checkpoint = read_checkpoint(folder)
        self.location = cache_location(self._settings, self.checkpoint)
        self.disk_tokens = {}  # By request, unless it is 0.
        self.computed_tokens = 0
        self.written_bytes = 0
        caches = self.runner.caches_by_group
        checkpoints = cached_checkpoints(self.checkpoint, self._settings)
        recipe = make_recipe(checkpoints, self._settings, self._capacity.device, weight_versions(*checkpoints), caches)
        self.transfers = BlockTransfers(self.location.folder(), recipe, caches, self.runner.kernels.device, rank=0)
        self.restart()

    def restart(self, finish_writes=True):
        """Lose every request and all that is in memory."""
        if finish_writes:
            self.finish_writes()
        self._inbox = inbox = queue.SimpleQueue()  # For the scheduler. None only wakes it.
        self.transfers.attach(inbox.put)
        self.runner.collect(wait=True)
        for group in self.runner.caches_by_group:
            for cache in group:
                cache.view(torch.uint8).fill_(STALE_BYTE)

        def wake(seconds):
            timer = threading.Timer(seconds, inbox.put, [None])
            timer.daemon = True
            timer.start()

        self.searcher = DiskSearcher(WeightHasher(self.location), self.transfers.recipe, wake)
        self.searcher._finding_key.result()
        self.scheduler = Scheduler(self._capacity, self._settings, self._note_event, disk=self.searcher)
        self._service = SchedulerService(self.scheduler, self, ["executor"], mark=lambda request: None)

    def finish_writes(self):
        self.transfers.finish_writes(PATIENCE_SECONDS)

    def bytes_of_prefix(self, prompt):
        """The content of each block that memory has for this prompt, by its cache group and its index."""
        cache = self.scheduler.cache
        packed = PackedRequest.pack(Encoded(0, 0, prompt, Options(max_tokens=1)))
        sequence = Sequence(0, packed, len(prompt), len(prompt) + 1, 0.0, 0.0, 0, None)
        sequence.unpack()
        count = len(cache.find_prefix(sequence).blocks)
        contents = {}
        for group, index in [*((0, index) for index in range(count)), *cache.bounded_blocks_at(count)]:
            block = cache.pools[group].by_hash[sequence.prefix_hashes[index + 1]]
            layers = [layer[block].view(torch.uint8).cpu().numpy() for layer in self.runner.caches_by_group[group]]
            contents[group, index] = b"".join(layer.tobytes() for layer in layers)
        return contents

    def add(self, prompt, key="", cache_salt="", **options):
        add = self.scheduler.add
        self.scheduler.add = lambda packed, now: add(structs.replace(packed, key=key, cache_salt=cache_salt), now)
        try:
            return super().add(prompt, **options)
        finally:
            del self.scheduler.add

    def step(self):
        """Send what can be sent, then take in one message. False if there was nothing to do."""
        self._service.send_steps(self._tick())
        for result in self.runner.collect(wait=self._inbox.empty()):
            self.drafted += result.drafted
            self._inbox.put(result)
        is_reading = self.scheduler.disk._commands._reads
        if self.scheduler.due == math.inf and not self.scheduler.in_flight and not is_reading:
            return False
        if message := self._inbox.get(timeout=PATIENCE_SECONDS):
            if isinstance(message, StepResult):
                message.seconds = 0.01 + self.seconds_per_token * self.scheduler.in_flight[0].work.tokens
            self._service.handle(message, self._tick())
        return True

    def encode(self, generated):
        """The service encodes only what it sends to the detokenizer."""
        self._add_to_answers(generated)
        self.disk_tokens |= generated.disk_tokens
        return b""

    def send_encoded(self, name, frame):
        """`encode` has taken the message in."""

    def send(self, name, message):
        match message:
            case Step():
                self.runner.launch(message)
                self.tower_pieces += message.tower_pieces
                self.computed_tokens += sum(count for _, count in message.chunks)
            case LoadAdapter(path, slot):
                self.runner.lora.hold(slot, path)
                self._inbox.put(AdapterLoaded(path, succeeded=True))
            case LoadImage(slot, image):
                self.runner.tower.images[slot] = self.runner.tower.decode(image)
                self.decoded_images += 1
                self._inbox.put(ImageLoaded(slot, succeeded=True))
            case _ if isinstance(message, DiskCommand):
                self.transfers.handle(message)

    def _note_event(self, event, **fields):
        self.events.append(event)
        self.written_bytes += fields["bytes"] if event == "disk_write" else 0


def bytes_on_disk(directory):
    """The room that the cache's files take, in whole pages. No server may be writing."""
    return sum(-(-path.stat().st_size // PAGE_BYTES) * PAGE_BYTES for path in directory.glob("blocks-*/*"))


def damage_a_file(directory, rng):
    """Cut, change, blank, swap or delete one of the cache's files, even while servers use them."""
    paths = sorted(directory.glob("blocks-*/*"))
    with contextlib.suppress(FileNotFoundError, IndexError):
        path = rng.choice(paths)
        data = path.read_bytes()
        at = rng.randrange(len(data) + 1)
        same_size = rng.choice(paths).read_bytes()[: len(data)]
        damaged = rng.choice([data[:at], data[:at] + b"?" + data[at + 1 :], bytes(len(data)), same_size, None])
        if damaged is None:
            path.unlink()
        else:
            with path.open("r+b") as file:  # This does not bring back a file that has just been evicted.
                file.write(damaged)
                file.truncate()
