"""Sets aside the requests that wait for their LoRA adapter, so that they do not hold up the queue behind them."""

from collections import OrderedDict

from chairlift.engine.scheduling.adapter_slots import AdapterSlots, adapters_of
from chairlift.engine.scheduling.policies import Policy
from chairlift.engine.scheduling.sequence import Sequence

MAX_SET_ASIDE_AT_ONCE = 256  # So that a deep queue does not delay a step.


class AdapterQueue:
    """A policy around another policy. A request waits here while its adapter has no slot, or is being read into one.

    Slots go to the adapters that have waited longest. Once an adapter has been read, a batch's worth of its requests go
    ahead of all others. While any adapter lacks a slot, the least recently admitted adapter gets no new requests, so
    that its slot comes free and no adapter starves.
    """

    def __init__(self, policy: Policy, slots: AdapterSlots, max_num_seqs: int) -> None:
        self._policy = policy
        self._slots = slots
        self._max_num_seqs = max_num_seqs
        self._set_aside: dict[str, dict[Sequence, None]] = {}  # By adapter, the longest waiting first.
        self._released: OrderedDict[Sequence, None] = OrderedDict()
        self._leaving: str | None = None  # The adapter that gets no new requests.
        self._is_blocked = False  # The policy's next request has yet to be set aside.

    @property
    def waits_for_adapter(self) -> bool:
        return bool(self._set_aside)

    def update(self, running: list[Sequence], now: float) -> None:
        """Call it before `peek`."""
        self._serve_set_aside(running)
        for _ in range(MAX_SET_ASIDE_AT_ONCE):
            if self._released:
                return
            head = self._policy.peek(len(running))
            self._is_blocked = head is not None and self._must_wait(head.source.adapter_path)
            if head is None or not self._is_blocked:
                return
            self._policy.admit(head, now)
            is_first = head.source.adapter_path not in self._set_aside
            self._set_aside.setdefault(head.source.adapter_path, {})[head] = None
            if is_first:
                self._serve_set_aside(running)

    def add(self, sequence: Sequence) -> None:
        self._policy.add(sequence)

    def peek(self, running: int) -> Sequence | None:
        if self._released:
            return next(iter(self._released))
        return None if self._is_blocked else self._policy.peek(running)

    def admit(self, sequence: Sequence, now: float) -> None:
        if sequence in self._released:
            del self._released[sequence]
        else:
            self._policy.admit(sequence, now)

    def discard(self, sequence: Sequence) -> None:
        adapter = sequence.source.adapter_path
        if sequence in self._released:
            del self._released[sequence]
        elif sequence in self._set_aside.get(adapter, ()):
            del self._set_aside[adapter][sequence]
            if not self._set_aside[adapter]:
                del self._set_aside[adapter]
        else:
            self._policy.discard(sequence)

    def prefill_order(self, sequence: Sequence, now: float) -> float:
        return self._policy.prefill_order(sequence, now)

    def _must_wait(self, adapter: str) -> bool:
        return not self._slots.is_ready(adapter) or adapter in self._set_aside or adapter == self._leaving

    def _serve_set_aside(self, running: list[Sequence]) -> None:
        """Give out slots in the order of waiting, and release the requests whose adapters have been read."""
        self._leaving = None
        for adapter in list(self._set_aside):
            in_use = adapters_of([*running, *self._released])
            if not self._slots.reserve(adapter, in_use):
                self._leaving = self._slots.next_to_leave(in_use)
                return
            if self._slots.is_ready(adapter):
                self._release(adapter)

    def _release(self, adapter: str) -> None:
        sequences = list(self._set_aside.pop(adapter))
        self._released.update(dict.fromkeys(sequences[: self._max_num_seqs]))
        for sequence in sequences[self._max_num_seqs :]:
            self._policy.add(sequence)
