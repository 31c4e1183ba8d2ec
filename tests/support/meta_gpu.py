"""Lets `--device cuda` start and run without a card. Its tensors are on torch's meta device, and hold no values.

Every torch operation and every Triton launch is checked for what would stall or crash on a real GPU.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from chairlift.engine.runner import startup
from chairlift.kernels.devices import Cuda
from chairlift.kernels.gpu.kernel_set import GpuKernels
from tests.support.fake_cuda import FakeCard
from tests.support.late_device import LateDevice

aten = torch.ops.aten
# The host needs their values, or the size of their result.
SYNCHRONISING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}


class GpuMisuse(BaseException):
    """Not an `Exception`, so that the engine cannot take it for the failure of one request."""


class MetaGpu(TorchDispatchMode):
    """While it is entered, it checks. Once `is_serving` is set, nothing may wait for the device but a mark."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.is_serving = False
        self.launches = 0
        self.marks = LateDevice(polls=2)
        self._is_capturing = False
        self._pinned = {}  # Host tensors, by the address of their storage.
        self._empty = torch.empty
        FakeCard(monkeypatch)
        monkeypatch.setattr(startup, "missing_build_tools", lambda: None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: self._check_wait("torch.cuda.synchronize"))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor.clone()))
        monkeypatch.setattr(torch, "empty", self._empty_or_pinned)
        monkeypatch.setattr(Cuda, "where", torch.device("meta"))
        monkeypatch.setattr(Cuda, "mark", lambda device: self.marks.mark())
        monkeypatch.setattr(GpuKernels, "record", lambda kernels, operations: self._capture(operations))
        monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: self._launch)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = tensors_in((arguments, keywords))
        on_device = any(tensor.is_meta for tensor in tensors)
        if operation.overloadpacket is aten.copy_ and arguments[0].device != arguments[1].device:
            target, source, *non_blocking = arguments
            self._check_copy(target if source.is_meta else source, any(non_blocking))
            return target if target.is_meta else target.zero_()
        if operation.overloadpacket is aten._to_copy:
            source = arguments[0]
            if keywords.get("device", source.device) != source.device:
                if source.is_meta:
                    raise GpuMisuse("The host waits for a copy from the device")
                self._check_copy(source, keywords.get("non_blocking"))
        elif on_device and operation.overloadpacket in SYNCHRONISING:
            raise GpuMisuse(f"The host waits for the device in {operation}")
        elif on_device and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            raise GpuMisuse(f"Mixed devices in {operation}")
        return operation(*arguments, **keywords)

    def _check_copy(self, host_tensor, non_blocking):
        if self._is_capturing:
            raise GpuMisuse("A graph holds a host pointer, for a copy")
        if not non_blocking:
            self._check_wait("a blocking copy")
        elif host_tensor.untyped_storage().data_ptr() not in self._pinned:
            self._check_wait("a copy with memory that is not pinned")

    def _check_wait(self, cause):
        if self.is_serving or self._is_capturing:
            raise GpuMisuse(f"The host waits for the device in {cause}")

    def _launch(self, *arguments, **keywords):
        self.launches += 1
        if not all(tensor.is_meta for tensor in tensors_in((arguments, keywords))):
            raise GpuMisuse("A kernel is given a host pointer")

    def _capture(self, operations):
        """As with a CUDA graph, the operations' Python code runs when they are recorded, and never again."""
        self._is_capturing = True
        operations()
        self._is_capturing = False

        def replay(meanwhile=None):
            if meanwhile:
                meanwhile()

        return replay

    def _pin(self, tensor):
        self._pinned[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def _empty_or_pinned(self, *arguments, pin_memory=False, **keywords):
        tensor = self._empty(*arguments, **keywords)
        return self._pin(tensor) if pin_memory else tensor


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
