"""Where a model's vision tower comes from, and that a model still serves text if its tower cannot be used."""

import shutil
from pathlib import Path

import pytest
import torch

from chairlift import RequestError, StartError, launch
from chairlift.actors.frontend.kept_files import KeptFiles
from chairlift.actors.frontend.model_files import keep_model
from chairlift.actors.runtime import hub
from chairlift.actors.runtime.companion_files import find_companion_beside
from chairlift.engine.settings import Settings
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.gguf_files import write_gguf
from tests.support.mmproj_files import PROCESSOR_KWARGS, convert_tower, write_text_model
from tests.support.mock_hub import mock_hub
from tests.support.vision_families import TALL, WIDE, save_vision_model

MODEL = "m-Q4_K_M.gguf"


@pytest.fixture(scope="module")
def safetensors(tmp_path_factory):
    return save_vision_model("qwen3-vl", tmp_path_factory.mktemp("safetensors"))


@pytest.fixture(scope="module")
def published(safetensors, tmp_path_factory):
    """A folder like a GGUF repository."""
    folder = tmp_path_factory.mktemp("gguf")
    write_text_model(safetensors, folder / MODEL)
    shutil.copy(write_gguf(folder / "mmproj-F16.gguf", *convert_tower(safetensors)), folder / "mmproj-F32.gguf")
    return folder


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published, tmp_path / "models")


@pytest.fixture
def keep(tmp_path):
    """Reads a model as a server does at its start."""
    kept_files = KeptFiles(str(tmp_path))
    yield lambda model, **flags: keep_model(kept_files, str(model), settings=Settings(str(model), **flags))[1]
    kept_files.delete(kept_files.paths)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["m-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-other-Q8_0.gguf", "mmproj-m-F16.gguf"], "mmproj-m-F16.gguf"),
        (["other-Q8_0.gguf", "other.mmproj-Q8_0.gguf", "m.mmproj-f16.gguf"], "m.mmproj-f16.gguf"),
        (["other-Q8_0.gguf", "mmproj-F16.gguf"], None),
        (["m-Q8_0-00001-of-00002.gguf", "mtp-m-Q8_0.gguf", "M-BF16-mmproj.gguf"], "M-BF16-mmproj.gguf"),
        (["mmproj-F16.gguf.part"], None),
    ],
)
def test_a_file_beside_the_model_is_taken_unless_it_may_be_another_models(others, expected, tmp_path):
    for name in (MODEL, *others):
        (tmp_path / name).touch()
    assert find_companion_beside("mmproj", tmp_path / MODEL) == (expected and tmp_path / expected)


def test_the_tower_is_found_beside_a_file_and_in_a_folder_or_is_named_or_left_out(folder, keep, tmp_path):
    assert keep(folder).tower
    assert keep(folder / MODEL).tower
    assert not keep(folder, language_model_only=True).tower
    elsewhere = (folder / "mmproj-F16.gguf").rename(tmp_path / "tower.gguf")
    assert Path(keep(folder, mmproj=str(elsewhere)).weight_files[-1]).name == "tower.gguf"


def test_a_bad_file_stops_the_start_only_if_the_operator_named_it(folder, keep, safetensors):
    mmproj = folder / "mmproj-F16.gguf"
    mmproj.write_bytes(mmproj.read_bytes()[:-1000])
    checkpoint = keep(folder)
    assert (checkpoint.tower, checkpoint.weight_files) == (None, [MODEL])
    assert str(mmproj) in checkpoint.unused_tower_reason
    for model, named, message in [
        (folder, mmproj, str(mmproj)),
        (folder, folder / MODEL, "not an mmproj file"),
        (folder, folder / "absent.gguf", "there is no file"),
        (safetensors, mmproj, "--mmproj is for GGUF models"),
    ]:
        with pytest.raises(StartError, match=message):
            keep(model, mmproj=str(named))


def test_a_tag_fetches_one_mmproj_from_the_models_commit_and_then_needs_no_hub(folder, keep, tmp_path, monkeypatch):
    def fail(*_):
        raise StartError("The disk is full.")

    with mock_hub(folder, tmp_path / "cache", monkeypatch) as server:
        assert not keep("a/b:Q4_K_M", language_model_only=True).tower
        assert server.fetched == {MODEL}
        with monkeypatch.context() as patch:
            patch.setattr(hub, "fetch", fail)
            assert keep("a/b:Q4_K_M").unused_tower_reason == "The disk is full."
        assert keep("a/b:Q4_K_M").tower
        assert (server.fetched, server.listings) == ({MODEL, "mmproj-F16.gguf"}, 1)
        monkeypatch.setattr(hub, "list_repository", lambda *_: pytest.fail("The hub was asked again."))
        assert keep("a/b:Q4_K_M").tower


def change_tensors(change):
    return lambda folder: edit_tensors(folder, change)


def change_tensor(name, change):
    return change_tensors(lambda tensors: tensors | {name: change(tensors.get(name)).contiguous()})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (change_tensors(lambda old: {name: old[name] for name in old if "visual" not in name}), "none of the tower's"),
        (change_tensor("model.visual.extra.weight", lambda _: torch.ones(4)), "does not use, such as visual.extra"),
        (change_tensor("model.visual.patch_embed.proj.weight", lambda old: old.movedim(1, -1)), "patch_embed"),
        (change_tensor("model.visual.merger.linear_fc2.weight", lambda old: old[:32]), r"[32, 256]"),
        (lambda folder: edit_json(folder / "config.json", vision_config={"hidden_act": "relu"}), "relu"),
        (lambda folder: edit_json(folder / "config.json", vision_config=[1]), "not valid"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", size=7), "image processor"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "preprocessor_config.json"),
    ],
)
def test_safetensors_with_an_unusable_tower_are_kept_for_text(change, reason, safetensors, keep, tmp_path):
    change(shutil.copytree(safetensors, tmp_path / "model"))
    checkpoint = keep(tmp_path / "model")
    assert checkpoint.tower is None
    assert reason in checkpoint.unused_tower_reason


@pytest.mark.slow
def test_a_served_gguf_model_answers_about_images_as_its_safetensors_do(safetensors, folder):
    chat = [{"role": "user", "content": [WIDE, "or", TALL]}]
    results = []
    for model in (safetensors, folder / MODEL):
        with launch(model, device="cpu", mm_processor_kwargs=PROCESSOR_KWARGS) as client:
            results.append(client.generate(chat, max_tokens=6, temperature=0, logprobs=True))
    expected, result = results
    assert (result.prompt_token_ids, result.token_ids) == (expected.prompt_token_ids, expected.token_ids)
    assert result.logprobs == pytest.approx(expected.logprobs, abs=0.01)
    with launch(folder, device="cpu", language_model_only=True) as client:
        assert client.generate("Hello", max_tokens=2, ignore_eos=True).token_ids
        with pytest.raises(RequestError, match="image"):
            client.generate(chat)
