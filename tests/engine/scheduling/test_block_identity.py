"""A cached block's name depends on its tokens and its scope, and on nothing that belongs to one process."""

import pytest
from msgspec.structs import replace

from chairlift.engine.encoded import Encoded, PackedRequest
from chairlift.engine.messages import Capacity
from chairlift.engine.protocol import Options
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings


def block_names(prompt=(1, 2, 3, 4, 5), **changes):
    """The names of the blocks that a fresh scheduler caches for one prompt, in blocks of two tokens."""
    scheduler = Scheduler(Capacity("none", 8, 2, 100, 1, 16), Settings("-"), lambda *_, **__: None)
    packed = PackedRequest.pack(Encoded(1, 0, prompt, Options(max_tokens=5)))
    fields = {"key": "k", "cache_salt": "s", "adapter_path": "/first", "adapter_hash": "a"} | changes
    scheduler.add(replace(packed, **fields), now=0)
    scheduler.schedule(now=0)
    scheduler.adapter_slots.finish_loading(fields["adapter_path"], succeeded=True)
    scheduler.schedule(now=0)
    names = list(scheduler.cache.pool.by_hash)
    assert len(names) == 2
    return names


def test_another_scheduler_gives_the_same_names_wherever_the_adapter_is_kept():
    assert block_names() == block_names(adapter_path="/second", request=9, tenant=3)


@pytest.mark.parametrize(
    "change",
    [
        {"key": "other"},
        {"cache_salt": "other"},
        {"adapter_hash": "other"},
        {"key": "ks", "cache_salt": ""},
        {"prompt": (9, 2, 3, 4, 5)},
    ],
)
def test_no_block_is_shared_across_scopes_or_earlier_tokens(change):
    assert not set(block_names()) & set(block_names(**change))
