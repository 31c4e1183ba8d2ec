"""Two engines and several tenants share a tiny folder, through crashes and damage."""

import random

import pytest

from tests.support.checkpoints import save_tiny_model
from tests.support.disk_engines import DiskEngine, bytes_on_disk, damage_a_file
from tests.support.engines import LocalEngine

BOUND = 900_000
TENANTS = [{}, {"key": "alice"}, {"key": "alice", "cache_salt": "salt"}]
MODELS = ["llama-tied-bf16", "gemma4-small", "qwen3.5"]
SLOW_CASES = [pytest.param(name, seed, marks=pytest.mark.slow) for name in MODELS for seed in range(1, 4)]


@pytest.mark.parametrize(("name", "seed"), [("gemma4-small", 0), *SLOW_CASES])
def test_every_answer_equals_its_cold_twin_and_the_folder_keeps_its_bound(name, seed, tmp_path):
    rng = random.Random(seed)
    model = save_tiny_model(name, tmp_path / "model")
    directory = tmp_path / "cache"
    bound = BOUND * (4 if name == "qwen3.5" else 1)  # Its blocks are larger.
    settings = {"prefix_cache_dir": str(directory), "prefix_cache_gb": bound / 1e9, "threads": 1, "max_num_seqs": 4}
    engines = [DiskEngine(model, kv_cache_tokens=size, **settings) for size in (800, 1600)]
    cold = LocalEngine(model, prefix_cache=False, speculate=False, threads=1)
    histories = [rng.choices(range(6), k=300) for _ in range(2)]  # With few distinct tokens, drafts are made.
    seen = [[] for _ in TENANTS]  # All that each tenant has sent.
    live = {engine: {} for engine in engines}
    compared = 0

    def compare_finished(engine):
        nonlocal compared
        for request in [each for each in live[engine] if engine.answers[each].reason]:
            prompt, options, may_hit = live[engine].pop(request)
            answer = engine.answers[request]
            assert [answer] == cold.generate([prompt], **options)
            assert may_hit() or not answer.cached_tokens
            compared += 1
            if len(prompt) < 500:
                histories.append(prompt + answer.tokens)

    def send(engine):
        history = rng.choice(histories[:2] + histories[-3:])
        prompt = history[: rng.choice([280, len(history)])] + rng.choices(range(6), k=rng.randint(1, 40))
        options = {"max_tokens": rng.randint(1, 50), "temperature": rng.choice([0, 1]), "seed": rng.randrange(99)}
        tenant = rng.randrange(len(TENANTS))
        seen[tenant].append(prompt[:32])
        request = engine.add(prompt, **TENANTS[tenant], **options)
        live[engine][request] = (prompt, options, lambda: seen[tenant].count(prompt[:32]) > 1)

    for _ in range(220):
        engine = rng.choice(engines)
        action = rng.choices(["send", "run", "damage", "crash", "abort"], weights=[6, 10, 2, 1, 0.5])[0]
        if action == "send":
            send(engine)
        elif action == "run":
            for _ in range(rng.randint(1, 40)):
                engine.step()
            compare_finished(engine)
        elif action == "damage":
            damage_a_file(directory, rng)
        elif action == "crash":
            engine.restart(finish_writes=False)
            live[engine].clear()
        elif live[engine]:
            engine.scheduler.finish(live[engine].popitem()[0], "abort")
        if rng.random() < 0.2:
            for each in engines:
                each.finish_writes()
            assert bytes_on_disk(directory) <= bound
    for engine in engines:
        engine.finish()
        compare_finished(engine)
        assert not live[engine]
    assert compared > 20
    assert sum(len(engine.disk_tokens) for engine in engines) > 3
    assert sum(engine.written_bytes for engine in engines) > 2 * bound  # So the folder has had to evict.
