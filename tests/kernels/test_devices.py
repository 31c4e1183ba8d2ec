"""`--gpu-memory-utilization` is one engine's share of the card, and a CPU's cache fits the process's limits."""

import resource

import psutil
import pytest
import torch

from chairlift.kernels.devices import CUDA_GRAPH_RESERVE_BYTES, MAX_BYTES_OUTSIDE_TORCH, Cuda, Host
from tests.support.fake_cuda import GIB, FakeCard


@pytest.fixture
def card(monkeypatch):
    return FakeCard(monkeypatch, total=80 * GIB)


def load_weights(card, process):
    card.in_torch[process] = 15 * GIB
    card.outside_torch[process] = GIB


def test_two_engines_at_045_get_the_same_cache(card):
    for process in ("first", "second"):
        card.current = process
        device = Cuda(0.45)
        load_weights(card, process)
        assert device.spare_bytes() == (36 - 16) * GIB
        card.in_torch[process] += device.spare_bytes()
    assert card.free == 8 * GIB


def test_an_engine_that_starts_at_the_same_time_takes_little_from_this_ones_share(card):
    device = Cuda(0.45)
    load_weights(card, "engine")
    card.in_torch["other"] = 36 * GIB
    assert device.spare_bytes() == (36 - 15) * GIB - MAX_BYTES_OUTSIDE_TORCH


def test_a_process_that_ends_does_not_enlarge_the_share(card):
    card.in_torch["other"] = 36 * GIB
    device = Cuda(0.45)
    card.in_torch = {"engine": 15 * GIB}
    assert device.spare_bytes() == (36 - 15) * GIB


def test_a_share_that_is_not_all_free_shrinks_to_what_is(card):
    card.in_torch["other"] = 50 * GIB
    device = Cuda(0.9)
    load_weights(card, "engine")
    assert device.spare_bytes() == 14 * GIB - CUDA_GRAPH_RESERVE_BYTES


@pytest.mark.parametrize(("kind", "used"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_the_system_grants_a_cpus_default_cache_under_a_ulimit(kind, used):
    limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), used) + GIB // 2, limits[1]))
    try:
        cache = Host().zeros((Host().spare_bytes(),), torch.uint8)
    finally:
        resource.setrlimit(kind, limits)
    assert GIB / 8 < len(cache) < GIB / 2
