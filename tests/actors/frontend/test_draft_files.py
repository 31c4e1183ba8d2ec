"""Which files a server drafts with, and where it finds them."""

import shutil

import pytest

from chairlift import launch
from chairlift.actors.frontend.draft_files import keep_draft
from chairlift.actors.frontend.kept_files import KeptFiles
from chairlift.actors.frontend.model_files import keep_model
from chairlift.engine.errors import StartError
from chairlift.engine.settings import Settings
from tests.support.checkpoints import save_tiny_model
from tests.support.draft_heads import add_mtp_head, save_assistant, write_mtp_ggufs
from tests.support.mock_hub import mock_hub
from tests.support.processes import logged

MODEL = "m-Q4_K_M.gguf"
HEAD = "mtp-m-Q8_0.gguf"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    write_mtp_ggufs(add_mtp_head(save_tiny_model("qwen3.5", tmp_path_factory.mktemp("model"))), folder)
    return folder


@pytest.fixture
def folder(converted, tmp_path):
    """Like a GGUF repository whose head has a file of its own."""
    (tmp_path / "models").mkdir()
    for source, name in [("bare.gguf", MODEL), ("mtp-bare.gguf", HEAD)]:
        shutil.copy(converted / source, tmp_path / "models" / name)
    return tmp_path / "models"


@pytest.fixture
def head_kind(tmp_path):
    """The kind of head that a server would keep files for, or None."""
    kept_files = KeptFiles(str(tmp_path))

    def find(model, **flags):
        settings = Settings(str(model), **flags)
        kept = keep_draft(kept_files, settings, *keep_model(kept_files, str(model), settings=settings))
        return kept and kept[1].config.draft_head.kind

    yield find
    kept_files.delete(kept_files.paths)


def test_an_mtp_file_beside_the_model_is_used_unless_it_is_unwanted_unneeded_or_damaged(folder, converted, head_kind):
    assert head_kind(folder) == head_kind(folder / MODEL) == "mtp"
    assert head_kind(folder, speculate=False) is None
    assert head_kind(folder, tensor_parallel_size=2) is None
    assert head_kind(shutil.copy(converted / "whole.gguf", folder / "m-Q8_0.gguf")) is None
    (folder / HEAD).write_bytes((folder / HEAD).read_bytes()[:-100])
    with pytest.warns(UserWarning, match="mtp- file is not used"):
        assert head_kind(folder / MODEL) is None
    with pytest.raises(StartError, match=HEAD):
        head_kind(folder / MODEL, draft_model=str(folder / HEAD))


def test_a_tag_fetches_the_mtp_file_too_and_the_file_can_be_named(folder, head_kind, tmp_path, monkeypatch):
    with mock_hub(folder, tmp_path / "cache", monkeypatch) as server:
        assert head_kind("a/b:Q4_K_M", speculate=False) is None
        assert server.fetched == {MODEL}
        assert head_kind("a/b:Q4_K_M") == "mtp"
        assert server.fetched == {MODEL, HEAD}
    with mock_hub(folder, tmp_path / "another cache", monkeypatch):
        assert head_kind(folder / MODEL, draft_model=f"a/b:{HEAD}") == "mtp"


def test_an_assistant_is_downloaded_without_a_tokenizer_and_must_fit_the_model(
    folder, head_kind, tmp_path, monkeypatch
):
    gemma = save_tiny_model("gemma4-large", tmp_path / "gemma")
    with mock_hub(save_assistant(gemma, tmp_path / "assistant"), tmp_path / "cache", monkeypatch):
        assert head_kind(gemma, draft_model="a/b") == "assistant"
        with pytest.raises(StartError, match="a type of layer that the model does not have"):
            head_kind(folder, draft_model="a/b")
    with pytest.raises(StartError, match=r"is for the Qwen3\.5 family"):
        head_kind(gemma, draft_model=str(folder / HEAD))


@pytest.mark.slow
def test_a_model_is_served_without_an_mtp_file_whose_tensors_cannot_load(folder, tmp_path):
    (folder / HEAD).write_bytes((folder / HEAD).read_bytes().replace(b"nextn.enorm", b"nextn.other"))
    log = tmp_path / "log"
    with launch(folder / MODEL, device="cpu", threads=1, log=log) as client:
        assert client.generate([1, 2], max_tokens=3).token_ids
    assert [each["draft_cache"] for each in logged(log, "engine_ready")] == [None]
    assert "without the model's mtp- file" in logged(log, "draft_model_dropped")[0]["message"]
