"""Decides which LoRA adapters the executor holds. A sequence is admitted only once its adapter is in a slot."""

from collections.abc import Collection, Iterable

from chairlift.engine.messages import LoadAdapter, SlottedAdapter
from chairlift.engine.scheduling.sequence import Sequence


class AdapterSlots:
    """An adapter keeps its slot until another adapter needs it.

    The executor gets a `LoadAdapter` after every step that used the slot's last adapter, so it may write over the slot
    at once, while later steps run.
    """

    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._loaded: dict[str, int] = {}  # Slots by adapter, the least recently admitted first.
        self._loading: dict[str, int] = {}
        self._messages: list[LoadAdapter] = []

    def is_ready(self, adapter: str) -> bool:
        """The base model, whose adapter is the empty string, needs no slot."""
        return not adapter or adapter in self._loaded

    def reserve(self, adapter: str, in_use: Collection[str]) -> bool:
        """Start to load the adapter, unless it has a slot. Returns False if every slot is in use or is being loaded."""
        if adapter in self._loaded or adapter in self._loading:
            return True
        if self._free:
            slot = self._free.pop()
        elif idle := next((each for each in self._loaded if each not in in_use), None):
            slot = self._loaded.pop(idle)
        else:
            return False
        self._loading[adapter] = slot
        self._messages.append(LoadAdapter(adapter, slot))
        return True

    def take_messages(self) -> list[LoadAdapter]:
        """What the executors are to be told."""
        messages = self._messages
        self._messages = []
        return messages

    def finish_loading(self, adapter: str, succeeded: bool) -> None:
        slot = self._loading.pop(adapter)
        if succeeded:
            self._loaded[adapter] = slot
        else:
            self._free.append(slot)

    def next_to_leave(self, in_use: Collection[str]) -> str | None:
        """Of the adapters in use, the one that was admitted least recently."""
        return next((each for each in self._loaded if each in in_use), None)

    def admit(self, adapter: str) -> SlottedAdapter | None:
        if not adapter:
            return None
        self._loaded[adapter] = self._loaded.pop(adapter)
        return SlottedAdapter(adapter, self._loaded[adapter])


def adapters_of(sequences: Iterable[Sequence]) -> set[str]:
    return {sequence.source.adapter_path for sequence in sequences if sequence.source.adapter_path}
