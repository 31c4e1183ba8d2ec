"""A file that is damaged, inconsistent or not a model gets one message that names the cause."""

import os
import random
import struct
import tracemalloc

import numpy
import pytest

from chairlift import StartError
from chairlift.engine.text.vocabulary import load_tokenizer
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.gguf.header import read_header
from tests.support.engines import LocalEngine
from tests.support.gguf_files import write_gguf

HUGE = struct.pack("<Q", 1 << 60)


@pytest.fixture
def path(llama, tmp_path):
    return write_gguf(tmp_path / "model.gguf", *llama)


def header_size(path):
    return min(tensor.offset for tensor in read_header(path).tensors.values())


def assert_refused(path, message):
    with pytest.raises(StartError, match=message):
        read_checkpoint(path)


def test_a_file_that_is_cut_anywhere_is_refused(path):
    for size in [path.stat().st_size - 1, *range(header_size(path), 3, -97)]:
        os.truncate(path, size)
        assert_refused(path, "model.gguf is cut short")


@pytest.mark.parametrize(
    ("after", "skipped", "written", "message"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "little-endian"),
        (b"GGUF", 4, HUGE, "claims to have .* tensors"),
        (b"GGUF", 12, HUGE, "claims to have .* keys"),
        (b"GGUF", 20, HUGE, "header does not end"),
        (b"ggml.tokens", 8, HUGE, "claims to have .* values"),
        (b"ggml.tokens", 24, b"\xff", "not UTF-8"),
        (b"ggml.token_type", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"blk.1.ffn_up.weight", 0, struct.pack("<I", 1 << 30), "ffn_up.weight has .* dimensions"),
        (b"blk.1.ffn_up.weight", 4, HUGE, "overlaps"),
        (b"blk.1.ffn_up.weight", 20, struct.pack("<I", 15), "stores blk.1.ffn_up.weight as Q8_K"),
        (b"blk.1.ffn_up.weight", 20, struct.pack("<I", 12), "which Q4_K cannot have"),
        (b"blk.1.ffn_up.weight", 24, struct.pack("<Q", 32), "ffn_up.weight overlaps"),
        (b"blk.1.ffn_up.weight", 24, struct.pack("<Q", 33), "not aligned"),
        (b"blk.1.ffn_up.weight", 24, HUGE, "its tensors need"),
        (b"blk.1.ffn_up.weight", -15, b"0", "blk.0.ffn_up.weight twice"),
    ],
)
def test_a_damaged_header_is_refused_in_little_memory(after, skipped, written, message, path):
    data = bytearray(path.read_bytes())
    start = data.index(after) + len(after) + skipped
    data[start : start + len(written)] = written
    path.write_bytes(data)
    os.truncate(path, 1 << 33)  # Counts cannot be checked against the size of a large file alone.
    tracemalloc.start()
    assert_refused(path, message)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.slow
def test_no_byte_of_the_header_can_cause_another_error_than_ours(path):
    whole = path.read_bytes()
    size = header_size(path)
    dice = random.Random(0)
    refused = 0
    for _ in range(2000):
        data = bytearray(whole)
        data[dice.randrange(size)] = dice.choice([0, 1, 6, 8, 9, 127, 255])
        path.write_bytes(data)
        try:
            read_checkpoint(path)
            load_tokenizer(path)
        except StartError:
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"<!doctype html>", "not a GGUF file"),
        (b"", "not a GGUF file"),
    ],
)
def test_a_file_of_another_kind_is_named(contents, message, path):
    path.write_bytes(contents)
    assert_refused(path, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.architecture": "mamba"}, "architecture mamba is not supported"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"llama.expert_count": 8}, "number of experts, 8"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.rope.scaling.attn_factor": 1.5}, "rope.scaling.attn_factor, 1.5"),
        ({"llama.expert_group_count": 2}, "expert_group_count, 2"),
        ({"llama.embedding_length_out": 8}, "embedding_length_out, 8"),
        ({"llama.attention.value_length": 8}, "attention.value_length, 8"),
        ({"llama.pooling_type": 1}, "pooling_type, mean"),
        ({"llama.pooling_type": 4}, "is a reranker"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.block_count": 2**31 - 1}, "no tensor blk.2.attn_norm"),
        ({"llama.context_length": 2**31 - 1}, "max_position_embeddings"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": float("inf")}, "not finite"),
        ({"llama.embedding_length": None}, "metadata of .*model.gguf lacks 'embedding_length'"),
        ({"llama.attention.head_count": "four"}, "metadata of .*model.gguf is not valid"),
        ({"general.sampling.top_p": 7.0}, "sampling defaults"),
        ({"tokenizer.ggml.model": "bert"}, "bert, is not supported"),
        ({"tokenizer.ggml.pre": "newest"}, "pre-tokenizer .* newest, is not supported"),
        ({"tokenizer.ggml.pre": "default"}, "pre-tokenizer .* default, is not supported"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer"),
        ({"tokenizer.ggml.merges": None}, "no merges"),
        ({"tokenizer.ggml.token_type": [1]}, "differ in length"),
        ({"tokenizer.ggml.tokens": ["a", "a"]}, "a token twice"),
    ],
)
def test_metadata_that_cannot_be_served_is_refused_by_name(changes, message, llama, tmp_path):
    keys, tensors = llama
    assert_refused(write_gguf(tmp_path / "model.gguf", keys | changes, tensors), message)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("blk.1.attn_k.weight", None, "lacks the tensor blk.1.attn_k.weight"),
        ("blk.1.attn_k.weight", (7, 64), r"blk.1.attn_k.weight has shape \[7, 64\]"),
        ("blk.1.attn_qkv.weight", (7, 64), "blk.1.attn_qkv.weight has 7 rows"),
        ("blk.2.attn_k.weight", (7, 64), "does not use: blk.2.attn_k.weight"),
    ],
)
def test_a_tensor_that_is_missing_misshapen_or_left_over_is_named(name, shape, message, llama, tmp_path):
    keys, tensors = llama
    tensors = {other: tensor for other, tensor in tensors.items() if other != name}
    if shape:
        tensors[name] = (numpy.zeros(shape, numpy.float32), "F32")
    with pytest.raises(StartError, match=message):
        LocalEngine(write_gguf(tmp_path / "model.gguf", keys, tensors))


def test_split_files_must_all_be_there_under_their_own_names(llama, tmp_path):
    write_gguf(tmp_path / "model.gguf", *llama, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert read_checkpoint(first).weight_files == [first.name, second.name, third.name]
    assert_refused(second, "Give the first part")
    third.replace(second)
    assert_refused(first, "00002-of-00003.gguf is not part 2 of 3")
    second.unlink()
    assert_refused(first, "00002-of-00003.gguf is missing")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "part 1 of 3")


def test_a_folder_stands_for_its_one_model(path):
    (path.parent / "mmproj-F16.gguf").touch()
    (path.parent / "config.json").write_text("{}")
    assert read_checkpoint(path.parent).path == path
    (path.parent / "other.gguf").touch()
    assert_refused(path.parent, "several GGUF models.*: model.gguf, other.gguf")
