"""Computes the logits. The head is separate from the decoder, because an embedder uses the hidden states directly."""

from dataclasses import dataclass

from chairlift.engine.model.decoder import HiddenStates
from chairlift.kernels.interface import Kernels, Linear, Rows


@dataclass(frozen=True)
class LmHead:
    kernels: Kernels
    projection: Linear
    logit_cap: float | None  # Gemma's soft cap.

    def forward(self, hidden: HiddenStates, logits: Rows) -> None:
        hidden.project(self.projection, logits)
        if self.logit_cap:
            self.kernels.cap(logits, self.logit_cap)
