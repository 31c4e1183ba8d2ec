import msgspec

from chairlift.engine.requests.affinity import Affinity, hash_prefixes


def test_a_prefix_keeps_its_replica_unless_that_is_much_busier():
    affinity = Affinity()
    affinity.remember([1, 2], "a")
    affinity.remember([1], "b")
    assert [affinity.choose(hashes, {"a": 5, "b": 2}) for hashes in ([1, 2, 3], [1, 9], [8])] == ["a", "b", None]
    assert affinity.choose([1, 2], {"a": 20, "b": 2}) == "b"


def test_prompts_that_start_alike_share_hashes_whatever_their_lengths_but_only_under_one_key():
    short = msgspec.msgpack.encode("x" * 200)
    long = msgspec.msgpack.encode("x" * 1024)
    assert len(hash_prefixes("one", long)) == 4
    assert hash_prefixes("one", short) == hash_prefixes("one", long)[:1]
    assert hash_prefixes("one", short) != hash_prefixes("other", short)
