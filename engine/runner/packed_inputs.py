"""A step's inputs, packed into one array so that one copy brings them to the device."""

import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chairlift.kernels import fields
from chairlift.kernels.devices import Device

ALIGNMENT_WORDS = 4  # Each part starts on a multiple of this many 32-bit words, which is 16 bytes.

Part = TypeVar("Part")


class InputParts(NamedTuple, Generic[Part]):
    """A run is one sequence's tokens in the step, and a span is a piece of a run. See `kernels.interface.Batch`."""

    token_count: Part
    decode_count: Part
    span_count: Part
    run_count: Part
    kept_run_count: Part
    sample_count: Part
    rows: Part
    positions: Part
    spans: Part
    runs: Part
    sample_at: Part
    sampling: Part


class PackedInputs:
    """Write to the views in `host`, then `send`. Kernels read the views in `on_device`."""

    def __init__(self, device: Device, tokens: int, spans: int, samples: int) -> None:
        shapes = InputParts[tuple[int, ...]](
            token_count=(1,),
            decode_count=(1,),
            span_count=(1,),
            run_count=(1,),
            kept_run_count=(1,),
            sample_count=(1,),
            rows=(tokens,),
            positions=(tokens,),
            spans=(spans, 2),
            runs=(samples, 2),
            sample_at=(samples,),
            sampling=(samples, fields.INPUTS),
        )
        layout = []
        word_count = 0
        for shape in shapes:
            size = math.prod(shape)
            layout.append((slice(word_count, word_count + size), shape))
            word_count += size + -size % ALIGNMENT_WORDS
        self._device = device
        self._host_words = np.zeros(word_count, np.int32)
        self._device_words = device.zeros((word_count,), torch.int32)
        host = InputParts[NDArray[Any]](*(self._host_words[word_slice].reshape(shape) for word_slice, shape in layout))
        on_device = InputParts[Tensor](*(self._device_words[word_slice].view(shape) for word_slice, shape in layout))
        self.host = host._replace(sampling=host.sampling.view(np.float32))
        self.on_device = on_device._replace(sampling=on_device.sampling.view(torch.float32))

    def send(self) -> None:
        self._device_words.copy_(self._device.stage(self._host_words), non_blocking=True)


def upload(device: Device, array: NDArray[Any]) -> Tensor:
    """Copy the array to the device, without waiting. On a CPU the result shares the array's memory."""
    return device.stage(array).to(device.where, non_blocking=True)
