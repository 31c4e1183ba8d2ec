"""Random LoRA adapters of one projection, for the kernels' tests and for `bin/gpu-check`."""

import numpy as np
import torch

from chairlift.kernels.lora import Lora, LoraTiles

PADDING_ROWS = 2


class LoraLayer:
    def __init__(self, kernels, slot_by_row, inputs, widths, ranks):
        """`ranks` has one for each slot. Every slot has held a larger adapter before."""
        most = max(ranks)
        self.lora = Lora.empty(
            kernels.device, kernels.lora_dtype, slots=len(ranks), rank=most, inputs=inputs, widths=widths
        )
        self.tiles = LoraTiles(kernels.device, len(slot_by_row) + PADDING_ROWS, len(ranks))
        self.tiles.upload(np.array(slot_by_row, np.int32))
        self._slot_by_row = torch.tensor(slot_by_row)
        self._widths = widths
        self._matrices = {}
        for slot, rank in enumerate(ranks):
            for part, width in enumerate(widths):
                self.lora.write(slot, part, torch.ones(most, inputs), torch.ones(width, most))
            self.lora.clear(slot)
            for part, width in enumerate(widths if rank else []):
                a = (torch.randn(rank, inputs) / inputs**0.5).to(kernels.lora_dtype)
                b = (torch.randn(width, rank) / rank**0.5).to(kernels.lora_dtype)
                self.lora.write(slot, part, a, b)
                self._matrices[slot, part] = a.float(), b.float()

    def expected(self, x):
        """What is added to each row."""
        parts = [torch.zeros(len(x), width) for width in self._widths]
        for (slot, part), (a, b) in self._matrices.items():
            rows = (self._slot_by_row == slot).nonzero()[:, 0]
            parts[part][rows] = x.cpu()[rows].float() @ a.T @ b.T
        return torch.cat(parts, dim=1).to(x.device)
