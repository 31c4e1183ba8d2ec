"""Downloads, with the hub's own client and a mock hub on the loopback address."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import huggingface_hub
import numpy
import pytest
import torch

from chairlift import StartError, launch
from chairlift.actors.runtime.downloads import find_adapter, find_model
from chairlift.engine.weights.adapters import ADAPTER_FILES
from chairlift.engine.weights.checkpoint import WEIGHT_INDEX, WEIGHTS, read_checkpoint
from chairlift.engine.weights.gguf.files import find_tag, list_tags
from tests.support.checkpoints import edit_json, edit_tensors, load_reference
from tests.support.gguf_files import convert, write_gguf
from tests.support.mock_hub import mock_hub

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
COMPANIONS = [
    *("MTP/mtp-m-Q8_0.gguf", "dflash-m-Q8_0.gguf", "dspark-m-BF16.gguf", "eagle3-m-Q8_0.gguf", "imatrix.gguf"),
    *("m-Q6_K.imatrix.gguf", "m-mtp-Q4_0.gguf", "mmproj-F16.gguf"),
]
MODELS = ["m-BF16.gguf", "m-MTP-Q5_K_M.gguf", "m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q6_K_XL.gguf", "m_q4_0-it.gguf"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "repository").mkdir()
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    with mock_hub(tmp_path / "repository", tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.fixture
def repository(hub, tiny):
    return shutil.copytree(tiny, hub.folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def gguf_contents(tiny):
    """Its header takes several reads, and its last tensor is a part of its config."""
    keys, tensors = convert(load_reference(tiny))
    divisors = (numpy.arange(1, 9, dtype=numpy.float32), "F32")
    return keys | {"general.description": "x" * 600_000}, tensors | {"rope_freqs.weight": divisors}


def test_only_an_adapters_own_files_are_fetched_and_only_once(hub, repository):
    for name in ADAPTER_FILES:
        (repository / name).write_text(name)
    folder = find_adapter("a/b")
    hub.go_offline()
    assert (find_adapter("a/b"), hub.fetched) == (folder, set(ADAPTER_FILES))


def test_one_commit_is_fetched_and_then_needs_no_hub_even_if_the_cache_is_moved(hub, repository, tmp_path, monkeypatch):
    (repository / WEIGHT_INDEX).write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    commit = find_model("a/b", None).name
    moved = (tmp_path / "cache").rename(tmp_path / "moved")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(moved))
    folder = find_model("a/b", None)
    assert (folder, hub.listings) == (moved / "models--a--b" / "snapshots" / commit, 1)
    assert read_checkpoint(folder).weight_files == [WEIGHTS]


def test_a_download_into_a_linked_cache_then_needs_no_hub(hub, repository, tmp_path, monkeypatch):
    (tmp_path / "large" / "disk").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "large" / "disk")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "link"))
    assert (find_model("a/b", None), hub.listings) == (find_model("a/b", None), 1)


def test_the_small_files_and_those_that_an_index_names_are_fetched_and_no_others(hub, repository):
    (repository / WEIGHTS).rename(repository / "part[1].safetensors")
    (repository / WEIGHT_INDEX).write_text(json.dumps({"weight_map": {"a": "part[1].safetensors"}}))
    unwanted = {"consolidated.safetensors", "tekken.json", "onnx/config.json"}
    for name in [*unwanted, "added_tokens.json", "sentence_roberta_config.json", "1_Pooling/config.json"]:
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text("{}" + " " * len(name))
    folder = find_model("a/b", None)
    assert {name for name in hub.names() if not (folder / name).exists()} == unwanted


def edit_config(**fields):
    return lambda folder: edit_json(folder / "config.json", **fields)


def add_tensor(name, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors | {name: tensor})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (edit_config(architectures=["GPT2LMHeadModel"]), "GPT2"),
        (edit_config(quantization_config={"quant_method": "hqq"}), "hqq"),
        (lambda folder: (folder / "tokenizer.json").rename(folder / "tekken.json"), "^a/b has no tokenizer.json"),
        (edit_config(num_hidden_layers=3), "lacks the tensor model.layers.2"),
        (edit_config(hidden_size=128), r"has shape \[64\]"),
        (add_tensor("model.layers.0.self_attn.q_norm.weight", torch.ones(4)), "does not use.*q_norm"),
        (add_tensor("lm_head.weight", torch.ones(4, dtype=torch.float64)), "stored as F64"),
        (lambda folder: os.truncate(folder / WEIGHTS, 300_000), "Cannot read a/b/model.safetensors"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_fetched(change, message, hub, repository):
    change(repository)
    with pytest.raises(StartError, match=message):
        find_model("a/b", None)
    assert WEIGHTS not in hub.fetched


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture mamba"),
        ({"tokenizer.ggml.pre": "newest"}, {}, "pre-tokenizer of a/b/m-Q8_0-00001-of-00002.gguf, newest"),
        ({}, {"last": (numpy.zeros(4, numpy.int32), "I32")}, "00002-of-00002.gguf stores last as I32"),
    ],
)
def test_a_gguf_model_is_refused_by_the_headers_of_its_parts(keys, tensors, message, hub, gguf_contents):
    write_gguf(hub.folder / "m-Q8_0.gguf", gguf_contents[0] | keys, gguf_contents[1] | tensors, split_max_tensors=12)
    with pytest.raises(StartError, match=message):
        find_model("a/b:Q8_0", None)
    assert not hub.fetched


def test_weights_that_the_disk_has_no_room_for_are_not_fetched(hub, repository, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=100_000))
    with pytest.raises(StartError, match="--download-dir"):
        find_model("a/b", None)
    assert WEIGHTS not in hub.fetched


def test_a_mirror_that_sends_no_ranges_still_gives_the_model(hub, repository):
    hub.takes_ranges = False
    assert (find_model("a/b", None) / WEIGHTS).read_bytes() == (repository / WEIGHTS).read_bytes()


def test_an_adapter_in_place_of_a_model_is_told_how_to_be_served(hub):
    (hub.folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/base"}))
    (hub.folder / "config.json").write_text("{}")  # Some trainers save the base model's config too.
    for name in ("a/b", str(hub.folder)):
        with pytest.raises(StartError, match=f"chairlift serve org/base --lora-modules NAME={name}$"):
            read_checkpoint(find_model(name, None))


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        # These are the files that llama.cpp picks.
        ("Q8_0", "m-Q8_0.gguf"),
        ("bf16", "m-BF16.gguf"),
        ("Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q5_K_M", "m-MTP-Q5_K_M.gguf"),
        (None, "m-UD-Q4_K_M.gguf"),
        ("F16", None),
        ("Q6_K", None),
        # It finds none for these.
        ("Q4_0", "m_q4_0-it.gguf"),
        ("m-mtp-Q4_0.gguf", "m-mtp-Q4_0.gguf"),
    ],
)
def test_a_tag_picks_the_model_and_none_of_its_companions(tag, name):
    assert find_tag(tag, COMPANIONS + MODELS) == name


def test_each_listed_tag_picks_its_own_model():
    models = sorted([*MODELS, "m-Q4_K_M.gguf", "large-Q6_K.gguf", "small-Q6_K.gguf", "model.gguf"])
    assert [find_tag(tag, COMPANIONS + models) for tag in list_tags(COMPANIONS + models)] == models


@pytest.mark.parametrize("model", ["a/b:q8_0", "a/b"])
def test_only_the_files_of_the_tag_are_fetched_and_then_need_no_hub(model, hub, gguf_contents):
    (hub.folder / "Q8_0").mkdir()
    write_gguf(hub.folder / "Q8_0" / "m-Q8_0.gguf", *gguf_contents, split_max_tensors=12)
    for name in ("config.json", "m-BF16.gguf", "dflash-m-Q8_0.gguf"):
        (hub.folder / name).touch()
    path = find_model(model, None)
    assert (read_checkpoint(path).path, sorted(hub.fetched)) == (path, SPLIT)
    hub.go_offline()
    assert find_model(model, None) == path


def test_without_the_hub_what_another_program_downloaded_is_used(hub):
    (hub.folder / "m-BF16.gguf").write_text("weights")
    huggingface_hub.snapshot_download("a/b", revision="c" * 40)
    hub.go_offline()
    assert find_model("a/b:BF16", None).read_text() == "weights"
    for model, revision in [("a/b:Q4_K_M", None), ("a/b:BF16", "other")]:
        with pytest.raises(StartError, match="cannot be downloaded"):
            find_model(model, revision)


def download_as_an_earlier_release(name, files):
    folder = Path(huggingface_hub.snapshot_download("a/b", revision="c" * 40, allow_patterns=list(files)))
    receipt = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "chairlift", quote(f"{name}@main", safe=""))
    receipt.parent.mkdir(parents=True, exist_ok=True)
    receipt.write_text(json.dumps({"format": 2, "files": [str(folder / file) for file in files]}))
    return folder


@pytest.mark.parametrize("online", [True, False])
def test_what_an_earlier_release_downloaded_stays_at_its_commit(online, hub, repository):
    for name in ("m-Q8_0.gguf", "added_tokens.json", *ADAPTER_FILES):
        (repository / name).write_text("{}" + " " * len(name))
    folder = download_as_an_earlier_release("a/b", ["config.json", "tokenizer.json", WEIGHTS])
    download_as_an_earlier_release("a/b:Q8_0", ["m-Q8_0.gguf"])
    download_as_an_earlier_release("a/b:adapter", ADAPTER_FILES)
    if not online:
        hub.go_offline()
    found = (find_model("a/b", None), find_model("a/b:q8_0", None), find_adapter("a/b"))
    assert found == (folder, folder / "m-Q8_0.gguf", folder)
    assert ((folder / "added_tokens.json").exists(), hub.listings) == (online, 0)


@pytest.mark.parametrize("model", ["a/b", "a/b:Q5_K_M", "a/b:F16"])
def test_a_tag_that_is_missing_or_wrong_gets_the_list_of_tags(model, hub):
    for name in ("m-BF16.gguf", "m-UD-Q6_K_XL.gguf", "mmproj-F16.gguf"):
        (hub.folder / name).touch()
    with pytest.raises(StartError, match=r": BF16, UD-Q6_K_XL\.$"):
        find_model(model, None)
    assert not hub.fetched


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("llama3.2:1b", "Ollama name"),
        ("a/b:c:d", "does not name a model"),
        ("a b", "does not name a model"),
        ("a/b--c", "cannot be downloaded"),
        ("models/missing.gguf", "There is no file"),
        ("https://huggingface.co/a/b/tree/main", "name: a/b$"),
        ("hf.co/a/b:Q4_0", "name: a/b:Q4_0$"),
    ],
)
def test_a_name_that_cannot_be_served_is_refused_without_the_hub(model, message, hub):
    hub.go_offline()
    with pytest.raises(StartError, match=message):
        find_model(model, None)


def test_a_download_writes_nothing_to_the_hubs_home(hub, repository, tmp_path):
    """Permissions do not stop root, so this home is a link to nowhere, in which nobody can write."""
    (tmp_path / "home").symlink_to(tmp_path / "nowhere")
    code = "from chairlift.actors.runtime.downloads import find_model; print(find_model('a/b', None))"
    environment = os.environ | {"HF_HOME": str(tmp_path / "home")}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert (printed.strip(), hub.listings) == (str(find_model("a/b", None)), 1)


@pytest.mark.slow
def test_an_engine_serves_split_files_from_the_hubs_cache(hub, tiny, client):
    write_gguf(hub.folder / "m-F32.gguf", *convert(load_reference(tiny)), split_max_tensors=12)
    with launch("a/b:F32", device="cpu") as served:
        answers = [each.generate("Up the hill", max_tokens=6, temperature=0).token_ids for each in (served, client)]
    assert answers[0] == answers[1]
