"""Records CUDA graphs."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator

import torch


class GraphRecorder:
    """Graphs replay one at a time and keep no temporary tensor between replays, so they share one memory pool.

    No graph is destroyed while the recorder lives, even one that a newer graph has replaced. Destroying it frees the
    cuBLAS workspace of its stream, which the other graphs still use (https://github.com/pytorch/pytorch/issues/193402).
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Runs `operations` once before capturing them, because kernels cannot compile or load during a capture."""
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), gc_paused():
            operations()
            graph.capture_begin(self._pool)
            try:
                operations()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return functools.partial(self._replay, graph, operations)

    def _replay(self, graph: torch.cuda.CUDAGraph, _operations: Callable[[], None]) -> None:
        """`_operations` is passed only to keep its tensors alive. Likewise, `self` keeps all the graphs alive."""
        graph.replay()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, because destroying an old graph or event would invalidate a running capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
