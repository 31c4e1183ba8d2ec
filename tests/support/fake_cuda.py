"""The parts of `torch.cuda` that count memory, for a card that is not there."""

import torch

GIB = 1 << 30


class FakeCard:
    """Several processes can hold its memory. `torch.cuda` answers for the one that is `current`."""

    def __init__(self, monkeypatch, total=80 * GIB):
        self.total = total
        self.current = "engine"
        self.in_torch = {}  # By process.
        self.outside_torch = {}
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (self.free, self.total))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: self.in_torch.get(self.current, 0))
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)

    @property
    def free(self):
        return self.total - sum(self.in_torch.values()) - sum(self.outside_torch.values())
