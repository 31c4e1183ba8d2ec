"""The recorder of CUDA graphs, against a stand-in for `torch.cuda`."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch

from chairlift.kernels.gpu.graphs import GraphRecorder


@pytest.fixture
def live_graphs(monkeypatch):
    graphs = weakref.WeakSet()

    class Graph:
        def __init__(self):
            graphs.add(self)

        def capture_begin(self, pool):
            pass

        def capture_end(self):
            pass

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    for name in ("graph_pool_handle", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    return graphs


def test_no_graph_is_destroyed_while_another_can_be_replayed(live_graphs):
    recorder = GraphRecorder()
    for _ in range(3):
        replay = recorder.record(lambda: None)
    del recorder
    assert len(live_graphs) == 3
    del replay
    assert not live_graphs


def test_the_collector_rests_during_a_capture_and_resumes_even_after_an_error(live_graphs):
    collecting = []

    def operations():
        collecting.append(gc.isenabled())
        if len(collecting) == 2:  # The first run only compiles.
            raise RuntimeError

    with pytest.raises(RuntimeError):
        GraphRecorder().record(operations)
    assert (collecting[1], gc.isenabled()) == (False, True)
