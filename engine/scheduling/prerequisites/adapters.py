"""Decides which LoRA adapters the executor has loaded. A sequence is admitted only once its adapter is in a slot."""

from chairlift.engine.messages import LoadAdapter, SlottedAdapter
from chairlift.engine.scheduling.sequence import Sequence


class AdapterSlots:
    """Implements `Prerequisite`. An adapter is known by its path, and keeps its slot until another adapter needs it.

    Slots go to the adapters that have waited longest. While any adapter lacks a slot, the least recently admitted
    adapter gets no new sequences, so that its slot comes free and no adapter starves.

    The executor gets a `LoadAdapter` after the last step that used the slot, so it may overwrite the slot at once.
    """

    def __init__(self, count: int) -> None:
        self._free_slots = list(reversed(range(count)))
        self._loaded: dict[str, int] = {}  # The slot of each adapter, with the least recently admitted adapter first.
        self._loading: dict[str, int] = {}
        self._held_back: dict[str, dict[Sequence, None]] = {}  # Sequences held back, by adapter, longest wait first.
        self._draining_path: str | None = None  # The adapter that gets no new sequences, so that its slot comes free.
        self._front_is_waiting = False  # The sequence at the front of the queue has lost its adapter's slot.
        self._messages: list[LoadAdapter] = []

    @property
    def has_waiting_sequences(self) -> bool:
        return bool(self._held_back) or self._front_is_waiting

    def hold_back(self, sequence: Sequence, running: list[Sequence]) -> bool:
        path = sequence.source.adapter_path
        if path in self._held_back:
            self._held_back[path][sequence] = None
        elif not self._is_ready(path) or path == self._draining_path:
            self._held_back[path] = {sequence: None}
            self._assign_slots(running)
        return path in self._held_back

    def release(self, running: list[Sequence]) -> list[Sequence]:
        ready_path = self._assign_slots(running)
        return list(self._held_back.pop(ready_path)) if ready_path else []

    def check_or_load(self, sequence: Sequence, running: list[Sequence]) -> bool:
        self._front_is_waiting = not self._is_ready(sequence.source.adapter_path)
        if self._front_is_waiting:
            self._start_loading(sequence.source.adapter_path, in_use=adapter_paths(running))
        return not self._front_is_waiting

    def remove(self, sequence: Sequence) -> bool:
        self._front_is_waiting = False
        path = sequence.source.adapter_path
        if sequence not in self._held_back.get(path, ()):
            return False
        del self._held_back[path][sequence]
        if not self._held_back[path]:
            del self._held_back[path]
        return True

    def use(self, path: str) -> SlottedAdapter | None:
        """Find the slot for a sequence that is being admitted, and make its adapter the most recently admitted."""
        if not path:
            return None
        self._loaded[path] = self._loaded.pop(path)
        return SlottedAdapter(path, self._loaded[path])

    def take_messages(self) -> list[LoadAdapter]:
        messages, self._messages = self._messages, []
        return messages

    def finish_loading(self, path: str, succeeded: bool) -> None:
        adapter_slot = self._loading.pop(path)
        if succeeded:
            self._loaded[path] = adapter_slot
        else:
            self._free_slots.append(adapter_slot)

    def _is_ready(self, path: str) -> bool:
        """The base model, whose adapter path is empty, needs no slot."""
        return not path or path in self._loaded

    def _assign_slots(self, running: list[Sequence]) -> str | None:
        """Give out slots in the order of waiting. Returns the first wanted adapter that is ready, if any."""
        self._draining_path = None
        in_use = adapter_paths(running) if self._held_back else set()
        for path in self._held_back:
            if self._is_ready(path):
                return path
            if not self._start_loading(path, in_use):
                self._draining_path = next((each for each in self._loaded if each in in_use), None)
                break
        return None

    def _start_loading(self, path: str, in_use: set[str]) -> bool:
        """Start to load an adapter that is not ready. Returns False if every slot is in use or is being loaded."""
        if path in self._loading:
            return True
        if self._free_slots:
            adapter_slot = self._free_slots.pop()
        elif idle_path := next((each for each in self._loaded if each not in in_use), None):
            adapter_slot = self._loaded.pop(idle_path)
        else:
            return False
        self._loading[path] = adapter_slot
        self._messages.append(LoadAdapter(path, adapter_slot))
        return True


def adapter_paths(sequences: list[Sequence]) -> set[str]:
    return {sequence.source.adapter_path for sequence in sequences}
