import random

from chairlift.engine.protocol import Delta, Usage
from chairlift.engine.requests.backlog import MAX_MERGED_BYTES, Backlog, estimate_bytes


def test_a_merged_backlog_keeps_each_choice_whole_and_the_final_event_last():
    backlog = Backlog()
    final = Delta(1, "d", [4], 0, finish_reason="stop", usage=Usage(1, 4))
    for delta in [Delta(1, "a", [1]), Delta(1, "x", [9], 1), Delta(1, "b", [2]), final, Delta(1, "new", [5])]:
        backlog.put(delta)
    assert [delta.text for delta in backlog.pop_up_to(10**6)] == ["ab", "x", "d", "new"]


def test_its_size_counts_log_probabilities_and_no_merged_delta_grows_without_bound():
    dice = random.Random(0)
    backlog = Backlog()
    popped = []
    for token in range(5000):
        backlog.put(Delta(0, "", [token], dice.randrange(2), logprobs=[0.0], top_logprobs=[[(1, 0.0)] * 20]))
        if dice.random() < 0.002:
            popped.append(backlog.pop())
    assert backlog.bytes > 3000 * 20 * 100
    popped += backlog.pop_up_to(backlog.bytes)
    assert (len(backlog), backlog.bytes) == (0, 0)
    assert max(map(estimate_bytes, popped)) < 1.1 * MAX_MERGED_BYTES
    for index in range(2):
        tokens = [token for delta in popped if delta.index == index for token in delta.token_ids]
        assert tokens == sorted(tokens)
    assert sum(len(delta.token_ids) for delta in popped) == 5000
