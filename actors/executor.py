"""The executor's process, or actor: runs the scheduler's steps on the model in order, and reports each result."""

import asyncio
import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from chairlift.actors.runtime.process import Actor, ActorConfig, Log
from chairlift.actors.runtime.process_group import ProcessGroup
from chairlift.actors.runtime.progress import show_progress
from chairlift.actors.runtime.shared_numbers import thread_limit
from chairlift.actors.runtime.transport import Mailbox
from chairlift.engine.disk_cache.location import cache_location
from chairlift.engine.disk_cache.weight_hashes import weight_versions
from chairlift.engine.disk_messages import DiskCommand, DiskReport
from chairlift.engine.errors import as_request_error, print_failure
from chairlift.engine.messages import (
    AdapterLoaded,
    AnyMessage,
    Capacity,
    DropGrammar,
    Failed,
    GrammarLoaded,
    ImageLoaded,
    LoadAdapter,
    LoadGrammar,
    LoadImage,
    Step,
)
from chairlift.engine.runner.constraint import Constraint
from chairlift.engine.runner.disk.recipe import cached_checkpoints, make_recipe
from chairlift.engine.runner.disk.transfers import BlockTransfers
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.runner.startup import choose_device, explain_failures, start_runner
from chairlift.engine.runner.tower_inputs import TileInputs
from chairlift.engine.scheduling.fake_executor import FakeExecutor
from chairlift.kernels.devices import usable_cores
from chairlift.kernels.paging import BLOCK_SIZE

GPU_HANG_FACTOR = 6  # A GPU gives no sign of progress within a step, so `hang_seconds` is multiplied by this.
MAX_POLL_SECONDS = 1.0  # A longer gap between polls means that this process was paused, so only this much counts.
FAKE_CACHE_TOKENS = 1 << 20  # The default size of the KV cache that `--device none` pretends to have.


class BackgroundPools(NamedTuple):
    """Pools that compile grammars, read LoRA adapters and decode images during steps. Scheduler restarts keep them."""

    grammars: ThreadPoolExecutor
    adapters: ThreadPoolExecutor  # With one thread, a read from before a scheduler restart ends before any new one.
    images: ThreadPoolExecutor  # With one thread, only one image is in memory at its full size.


def start(config: ActorConfig, log: Log) -> Actor:
    settings = config.settings
    if settings.device == "none":
        return Actor(lambda mailbox: run_fake_executor(mailbox, config))
    on_gpu = choose_device(settings) == "cuda"
    ranks = None
    if settings.tensor_parallel_size > 1:
        rendezvous_file = f"{config.directory}/{config.epoch}-ranks"
        ranks = ProcessGroup(config.rank, settings.tensor_parallel_size, rendezvous_file, on_gpu)
    if not on_gpu:
        torch.set_num_threads(1)  # torch's thread pool would only take cores from the kernels' threads.
    location = cache_location(settings, config.checkpoint)
    with explain_failures():
        checkpoints = cached_checkpoints(config.checkpoint, settings) if location else []
        weight_files = weight_versions(*checkpoints)
    with show_progress() if config.rank == 0 else contextlib.nullcontext(lambda stage: None) as report:
        runner, capacity = start_runner(config.checkpoint, settings, ranks, report)
    torch.set_num_threads(1)  # On a GPU, torch's thread pool was needed only to load the weights.
    cores = max(settings.threads or 1, usable_cores() // settings.tensor_parallel_size)
    runner.kernels.limit_threads(thread_limit(config.busy_engines, cores))
    pools = BackgroundPools(
        grammars=ThreadPoolExecutor(2), adapters=ThreadPoolExecutor(1), images=ThreadPoolExecutor(1)
    )
    disk = None
    if location:
        # The recipe lists all that decides a KV block's bits, so that only an identical engine reuses stored blocks.
        recipe = make_recipe(checkpoints, settings, capacity.device, weight_files, runner.caches_by_group)
        disk = BlockTransfers(location.folder(), recipe, runner.caches_by_group, runner.kernels.device, config.rank)
    return Actor(
        lambda mailbox: ExecutorActor(mailbox, config, runner, capacity, pools, disk),
        runner.kernels.progress,
        wind_down=disk.finish_writes if disk else lambda: None,
    )


class ExecutorActor:
    def __init__(
        self,
        mailbox: Mailbox,
        config: ActorConfig,
        runner: ModelRunner,
        capacity: Capacity,
        pools: BackgroundPools,
        disk: BlockTransfers | None = None,
    ) -> None:
        self._disk = disk
        self._mailbox = mailbox
        self._runner = runner
        self._pools = pools
        self._sends_results = config.rank == 0  # Under tensor parallelism, the other ranks only compute.
        self._max_step_seconds = GPU_HANG_FACTOR * config.settings.hang_seconds
        self._waited_seconds = 0.0  # How long the device has been busy since the last launch.
        self._last_poll = 0.0
        self._loop = asyncio.get_running_loop()
        self._next_poll: asyncio.Handle | None = None
        runner.collect(wait=True)  # After a scheduler restart, discard the steps that are still running.
        runner.grammars.loaded.clear()
        mailbox.connect("scheduler")
        if disk:
            disk.attach(self._report_from_thread)
        if self._sends_results:
            if disk:
                mailbox.send("scheduler", disk.recipe)
            mailbox.send("scheduler", capacity)
        mailbox.listen(self._handle)

    def _handle(self, message: AnyMessage) -> None:
        match message:
            case Step():
                self._runner.launch(message)
                self._waited_seconds = 0.0
                self._last_poll = time.monotonic()
                self._poll()
            case LoadGrammar(request):
                load_future = self._loop.run_in_executor(self._pools.grammars, self._runner.grammars.load, message)
                load_future.add_done_callback(functools.partial(self._grammar_loaded, request))
            case DropGrammar(request):
                self._runner.grammars.loaded.pop(request, None)
            case LoadAdapter(folder, slot):
                assert self._runner.lora
                read_future = self._loop.run_in_executor(self._pools.adapters, self._runner.lora.hold, slot, folder)
                read_future.add_done_callback(functools.partial(self._adapter_loaded, folder))
            case LoadImage(slot, image):
                assert self._runner.tower
                decoding = self._loop.run_in_executor(self._pools.images, self._runner.tower.decode, image)
                decoding.add_done_callback(functools.partial(self._image_decoded, slot))
            case _ if self._disk and isinstance(message, DiskCommand):
                self._disk.handle(message)

    def _report_from_thread(self, report: DiskReport) -> None:
        self._loop.call_soon_threadsafe(self._mailbox.send, "scheduler", report)

    def _image_decoded(self, slot: int, decoding: asyncio.Future[list[TileInputs]]) -> None:
        assert self._runner.tower
        if error := decoding.exception():
            print_failure("An image could not be decoded", error, f": {error}")
        elif not self._mailbox.closed:  # After a scheduler restart, the slot may belong to another image.
            self._runner.tower.images[slot] = decoding.result()
        self._mailbox.send("scheduler", ImageLoaded(slot, succeeded=error is None))

    def _adapter_loaded(self, folder: str, reading: asyncio.Future[None]) -> None:
        if error := reading.exception():
            print_failure("An adapter could not be read", error, f": {error}")
        self._mailbox.send("scheduler", AdapterLoaded(folder, succeeded=error is None))

    def _grammar_loaded(self, request: int, loading: asyncio.Future[Constraint]) -> None:
        try:
            constraint = loading.result()
        except Exception as error:
            failure = as_request_error(error, "executor", request).as_event(None)
            self._mailbox.send("scheduler", Failed(request, failure))
            return
        if not self._mailbox.closed:
            self._runner.grammars.loaded[request] = constraint
            self._mailbox.send("scheduler", GrammarLoaded(request))

    def _poll(self) -> None:
        """Polling through the event loop, instead of blocking, lets the next step be launched as soon as it arrives."""
        if self._next_poll:
            self._next_poll.cancel()
        if self._mailbox.closed:
            return
        for result in self._runner.collect():
            if self._sends_results:
                self._mailbox.send("scheduler", result)
        if self._runner.busy:
            now = time.monotonic()
            self._waited_seconds += min(now - self._last_poll, MAX_POLL_SECONDS)
            self._last_poll = now
            if self._waited_seconds > self._max_step_seconds:
                raise TimeoutError  # The device has hung. This crashes the process, and the frontend restarts it.
            self._next_poll = self._loop.call_soon(self._poll)


def run_fake_executor(mailbox: Mailbox, config: ActorConfig) -> None:
    """`--device none`: no model runs, so a benchmark measures everything else."""
    checkpoint = config.checkpoint
    executor = FakeExecutor(token=checkpoint.config.vocab_size // 2)

    def handle(message: AnyMessage) -> None:
        match message:
            case Step():
                mailbox.send("scheduler", executor.run(message, seconds=0.0, idle_seconds=0.0, ended=time.time()))
            case LoadGrammar(request):
                mailbox.send("scheduler", GrammarLoaded(request))
            case LoadAdapter(folder):
                mailbox.send("scheduler", AdapterLoaded(folder, succeeded=True))

    max_num_seqs, max_num_batched_tokens = config.settings.batch_limits(on_cpu=False)
    capacity = Capacity(
        device="none",
        blocks=-(-(config.settings.kv_cache_tokens or FAKE_CACHE_TOKENS) // BLOCK_SIZE),
        block_size=BLOCK_SIZE,
        max_model_len=checkpoint.max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
    )
    mailbox.connect("scheduler")
    mailbox.send("scheduler", capacity)
    mailbox.listen(handle)
