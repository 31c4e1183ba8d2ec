"""Blocks go to the disk and come back, through the real scheduler and runner. A cold engine is the oracle."""

import shutil
import threading

import pytest

from chairlift.engine.disk_cache.folder import PAGE_BYTES, BoundedFolder
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, edit_tensors, load_reference, save_checkpoint, save_tiny_model
from tests.support.disk_engines import PATIENT, DiskEngine, always_using_the_disk
from tests.support.engines import ON_GPU, SLOW_TRITON, TRITON, LocalEngine, random_prompt
from tests.support.gguf_files import convert, write_gguf
from tests.support.pictures import noise, saved
from tests.support.vision import IMAGE, image_prompt, save_idefics3

PROMPT = random_prompt(300)
WHOLE_BLOCKS = 288  # The prompt's tokens in whole blocks.
KINDS_OF_CACHE = ["llama-tied-bf16", "mistral-window", "gemma4-small", "qwen3.5"]


def ask(engine, prompt=PROMPT, **options):
    """The answer, and how many tokens came from the disk."""
    request = engine.add(prompt, **options)
    (answer,) = engine.finish(request)
    return answer, engine.disk_tokens.get(request, 0)


def stored_blocks(engine):
    engine.finish_writes()
    return sorted(path for path in engine.location.folder().path.glob("*.kv") if path.stat().st_size > PAGE_BYTES)


@pytest.mark.parametrize("name", KINDS_OF_CACHE)
def test_a_conversation_goes_on_after_a_restart_with_the_same_bits(name, tmp_path):
    engine = DiskEngine(save_tiny_model(name, tmp_path))
    first, _ = ask(engine, max_tokens=70)
    engine.restart()
    assert ask(engine, max_tokens=70) == (first, WHOLE_BLOCKS)
    engine.restart()
    next_turn = PROMPT + first.tokens + random_prompt(20, seed=1)
    (cold,) = LocalEngine(tmp_path, speculate=False).generate([next_turn])
    assert ask(engine, next_turn) == (cold, 352)


@pytest.mark.parametrize("name", [pytest.param(each, marks=SLOW_TRITON) for each in ("gemma4-small", "qwen3.5")])
def test_the_triton_kernels_get_their_blocks_back_as_they_were_stored(name, tmp_path):
    prompt = random_prompt(700 if ON_GPU else 38)  # The interpreter is slow.
    engine = DiskEngine(save_tiny_model(name, tmp_path), device=TRITON, max_num_seqs=2, max_num_batched_tokens=64)
    with always_using_the_disk():
        first, _ = ask(engine, prompt, max_tokens=1)
        stored = engine.bytes_of_prefix(prompt)
        engine.restart()
        again, disk_tokens = ask(engine, prompt, max_tokens=1)
    assert disk_tokens == len(prompt) // 32 * 32
    assert engine.bytes_of_prefix(prompt) == stored
    assert again.logprobs == pytest.approx(first.logprobs, abs=0.01)


def test_keys_salts_and_adapters_find_only_their_own_blocks(tiny, tmp_path):
    adapters = [save_adapter(tiny, tmp_path / str(seed), seed) for seed in range(2)]
    scopes = [{}, {"key": "alice"}, {"cache_salt": "alice"}, *({"adapter": each} for each in adapters)]
    engine = DiskEngine(tiny, enable_lora=True)
    answers = []
    for scope in scopes:
        answer, disk_tokens = ask(engine, **scope)
        assert disk_tokens == 0
        answers.append(answer)
        engine.restart()
    assert [ask(engine, **scope) for scope in scopes] == [(answer, WHOLE_BLOCKS) for answer in answers]


def test_only_an_engine_that_would_compute_the_same_bits_finds_the_blocks(tmp_path, monkeypatch):
    model = save_checkpoint(tmp_path / "model", "llama")

    def hits(folder=model, **settings):
        engine = DiskEngine(folder, **settings)
        _, disk_tokens = ask(engine)
        engine.finish_writes()
        return disk_tokens

    assert hits() == 0
    copy = shutil.copytree(model, tmp_path / "copy")
    assert hits(copy, max_num_seqs=3, threads=1, speculate=False) == WHOLE_BLOCKS
    assert hits(dtype="bfloat16") == 0
    edit_json(copy / "config.json", rms_norm_eps=0.01)
    assert hits(copy) == 0
    with monkeypatch.context() as patch:
        patch.setattr("chairlift.engine.runner.disk.recipe.describe_processor", lambda device: ["another"])
        assert hits() == 0
    with monkeypatch.context() as patch:
        patch.setattr("chairlift.engine.runner.disk.recipe.hash_source", lambda: "other kernels")
        assert hits() == 0
    assert hits(prefix_cache_secret_file=str(tmp_path / "another secret")) == 0
    edit_tensors(model, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1})
    assert hits() == 0


def test_a_damaged_file_is_deleted_and_its_block_is_computed_and_stored_again(tiny):
    engine = DiskEngine(tiny)
    first, _ = ask(engine)
    files = sorted(stored_blocks(engine), key=lambda path: -path.stat().st_mtime_ns)  # In the prompt's order.
    whole = files[5].read_bytes()
    for damaged in (
        b"",
        whole[:-1],
        whole + b"\0",
        whole[:99] + bytes([whole[99] ^ 1]) + whole[100:],
        whole[:-1] + bytes([whole[-1] ^ 1]),
        files[4].read_bytes(),
    ):
        files[5].write_bytes(damaged)
        engine.restart()
        assert ask(engine) == (first, 5 * 32)
        engine.restart()
        assert ask(engine) == (first, WHOLE_BLOCKS)


def test_the_folder_is_private_and_holds_no_readable_block(tiny):
    engine = DiskEngine(tiny)
    ask(engine)
    files = stored_blocks(engine)
    folder = engine.location.folder().path
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir(), engine.location.secret_file))
    everything = b"".join(path.read_bytes() + path.name.encode() for path in files)
    for prefix_hash, block in engine.scheduler.cache.pool.by_hash.items():
        assert engine.runner.caches_by_group[0][0][block].numpy().tobytes()[:32] not in everything
        assert prefix_hash.hex()[:16].encode() not in everything
    assert len(files) == WHOLE_BLOCKS // 32


def test_a_short_prefix_is_not_stored(tiny):
    engine = DiskEngine(tiny)
    ask(engine, PROMPT[:240])
    assert not stored_blocks(engine)


def test_a_prefix_that_is_quicker_to_compute_than_to_read_is_not_stored(tiny, monkeypatch):
    monkeypatch.setattr("chairlift.engine.scheduling.disk.costs.BREAK_EVEN_BYTES_PER_SECOND", 1e5)
    engine = DiskEngine(tiny)
    ask(engine)
    assert not stored_blocks(engine)


def test_an_engine_on_a_gguf_file_finds_the_blocks_of_a_copy_in_another_folder(tiny, tmp_path):
    """A server reads its model through a new temporary folder at each start."""
    hits = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        engine = DiskEngine(write_gguf(folder / "model.gguf", *convert(load_reference(tiny))))
        hits.append(ask(engine)[1])
        engine.finish_writes()
    assert hits == [0, WHOLE_BLOCKS]


def test_a_prefix_that_other_traffic_has_evicted_comes_back(tiny):
    engine = DiskEngine(tiny, kv_cache_tokens=320)
    first, _ = ask(engine)
    engine.finish_writes()
    ask(engine, random_prompt(300, seed=1))
    assert ask(engine) == (first, WHOLE_BLOCKS)


def test_requests_that_share_a_prefix_share_one_read(tiny):
    engine = DiskEngine(tiny)
    ask(engine)
    engine.restart()
    answers = engine.generate([[*PROMPT, token] for token in range(4)])
    assert [answer.cached_tokens for answer in answers] == [WHOLE_BLOCKS] * 4
    assert list(engine.disk_tokens.values()) == [WHOLE_BLOCKS]


def test_a_preempted_stream_resumes_from_the_disk(tiny):
    prompts = [random_prompt(300, seed) for seed in range(2)]
    engine = DiskEngine(tiny, kv_cache_tokens=704, speculate=False)
    requests = [engine.add(prompt, max_tokens=380) for prompt in prompts]
    while engine.step():
        engine.finish_writes()
    assert "request_preempted" in engine.events
    assert engine.computed_tokens <= 600 + 32
    assert engine.finish(*requests) == LocalEngine(tiny).generate(prompts, max_tokens=380)


@pytest.mark.parametrize("stuck", ["contains", "read_into", "write"])
def test_a_disk_that_does_not_answer_costs_only_the_hits(tiny, monkeypatch, stuck):
    engine = DiskEngine(tiny)
    first, _ = ask(engine)
    engine.restart()
    disk_answers = threading.Event()
    operation = getattr(BoundedFolder, stuck)
    monkeypatch.setattr(BoundedFolder, stuck, lambda *arguments: disk_answers.wait() and operation(*arguments))
    for name in PATIENT:
        monkeypatch.setattr(name, 0.01)
    try:
        stream = engine.add(PROMPT[:5], max_tokens=40)
        assert ask(engine, random_prompt(300, seed=1))[0].reason == "length"
        assert ask(engine)[0] == first
        assert len(engine.answers[stream].tokens) == 40
    finally:
        disk_answers.set()
    assert ask(engine)[0] == first  # The late read has not changed the cache.


def test_a_folder_that_cannot_be_written_costs_only_the_hits(tiny, tmp_path, recwarn):
    (tmp_path / "file").touch()
    engine = DiskEngine(tiny, prefix_cache_dir=str(tmp_path / "file" / "cache"))
    first, _ = ask(engine)
    engine.restart()
    assert "for now: Not a directory" in str(recwarn.pop(UserWarning).message)
    assert ask(engine) == (first, 0)


def test_the_folder_may_be_deleted_at_any_time(tiny, tmp_path):
    engine = DiskEngine(tiny, prefix_cache_dir=str(tmp_path / "cache"))
    first, _ = ask(engine)
    engine.restart()
    shutil.rmtree(tmp_path / "cache")
    assert ask(engine) == (first, 0)
    engine.restart()
    assert ask(engine) == (first, WHOLE_BLOCKS)


@pytest.mark.parametrize("text_after", [2, 60])
def test_an_image_is_neither_decoded_nor_encoded_after_a_restart(tmp_path, text_after):
    """With little text after the image, the last whole block ends inside the image."""
    engine = DiskEngine(save_idefics3(tmp_path))
    prompt = image_prompt(random_prompt(10), saved(noise(70, 70)), random_prompt(text_after))
    options = {"images": prompt.images, "logit_bias": {IMAGE: -100}}
    first, _ = ask(engine, prompt.tokens, **options)
    engine.restart()
    engine.decoded_images, engine.tower_pieces = 0, []
    assert ask(engine, prompt.tokens, **options) == (first, (len(prompt.tokens) - 1) // 32 * 32)
    assert (engine.decoded_images, engine.tower_pieces) == (0, [])

    engine.restart()
    assert ask(engine, prompt.tokens, key="another", **options) == (first, 0)
    assert engine.decoded_images == 1
    other = image_prompt(random_prompt(10), saved(noise(70, 70, seed=1)), random_prompt(text_after))
    assert ask(engine, other.tokens, images=other.images)[1] == 0

    for path in stored_blocks(engine):
        path.write_bytes(b"damaged")
    engine.restart()
    assert ask(engine, prompt.tokens, **options) == (first, 0)
