"""Each file and key that sentence-transformers reads gives the library's answer, or is refused by name."""

import json
import shutil

import pytest
import torch

from chairlift import StartError
from chairlift.engine.settings import Settings
from chairlift.engine.weights.answer_digest import model_digest
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.pooling_config import TRANSFORMER_FILE_NAMES
from tests.support.pooling import POOLING, LocalPooler, reference, save_pooling_model

TEXTS = ["SNOW, ΟΔΟΣ </s>", "A chairlift carries skiers up the mountain, four at a time. " * 3]
TRANSFORMER = "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"
TEXT_OUTPUT = {"method": "forward", "method_output_name": "logits"}
ONLY_TEXT = {"modality_config": {"text": TEXT_OUTPUT}}
PROMPTS = {"prompts": {"query": "Q: ", "other": "O: "}}


@pytest.fixture(scope="module")
def with_files(tmp_path_factory):
    """Gives a function that copies a model, and adds keys to its files."""
    originals = {}

    def with_files(name, files):
        if name not in originals:
            originals[name] = save_pooling_model(name, tmp_path_factory.mktemp(name))
        folder = shutil.copytree(originals[name], tmp_path_factory.mktemp("edited"), dirs_exist_ok=True)
        for file, keys in files.items():
            path = folder / file
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
        return folder

    return with_files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("bert-mean", {TRANSFORMER: {}, "sentence_roberta_config.json": {"max_seq_length": 16}}),
        ("bert-mean", {TRANSFORMER: {"max_seq_length": 40, "tokenizer_args": {"model_max_length": 16}}}),
        ("bert-mean", {TRANSFORMER: {"do_lower_case": True, "processor_kwargs": {"truncation_side": "left"}}}),
        ("bert-mean", {"tokenizer_config.json": {"truncation_side": "left"}, MODEL: {"truncate_dim": 8}}),
        ("bert-mean", {"1_Pooling/config.json": POOLING, MODEL: PROMPTS | {"default_prompt_name": "other"}}),
        ("bert-cross", {TRANSFORMER: {"max_seq_length": 16}, MODEL: {"activation_fn": "torch.nn.Identity"}}),
        ("qwen3-yes-no", {TRANSFORMER: ONLY_TEXT}),
    ],
    ids=str,
)
def test_a_saved_key_changes_the_answer_as_it_does_in_sentence_transformers(with_files, name, files):
    folder = with_files(name, files)
    pooler = LocalPooler(folder, dtype="float32", truncate_prompt_tokens=-1)
    torch.testing.assert_close(pooler.pool(TEXTS), reference(folder, pooler.task, TEXTS), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_an_input_type_picks_the_prompt_that_sentence_transformers_picks(with_files):
    from sentence_transformers import SentenceTransformer

    folder = with_files("bert-mean", {MODEL: PROMPTS | {"default_prompt_name": "other"}})
    library = SentenceTransformer(str(folder), device="cpu")
    pooler = LocalPooler(folder, dtype="float32")
    methods = {"query": "encode_query", "search_query": "encode_query", "search_document": "encode_document"}
    for input_type, method in (methods | {"clustering": "encode"}).items():
        expected = getattr(library, method)(TEXTS[:1], convert_to_tensor=True)
        torch.testing.assert_close(pooler.pool(TEXTS[:1], input_type=input_type), expected, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_the_length_limit_is_read_from_every_file_that_sentence_transformers_tries(with_files, monkeypatch):
    from sentence_transformers.base.modules import Module, Transformer

    tried = []
    monkeypatch.setattr(Module, "load_config", classmethod(lambda _, **kwargs: tried.append(kwargs) or {}))
    Transformer.load_config("anywhere")
    assert len(tried) == len(TRANSFORMER_FILE_NAMES)
    for kwargs in tried:
        folder = with_files("bert-mean", {kwargs["config_filename"]: {"max_seq_length": 16}})
        assert read_checkpoint(folder).max_model_len == 16


@pytest.mark.parametrize(
    ("name", "files", "named"),
    [
        ("bert-mean", {TRANSFORMER: {"query_length": 32}}, "query_length"),
        ("bert-mean", {TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 8}}}}, "processing_kwargs"),
        ("bert-mean", {TRANSFORMER: {"config_args": {"num_hidden_layers": 1}}}, "num_hidden_layers"),
        ("bert-mean", {TRANSFORMER: {"tokenizer_args": {"add_eos_token": True}}}, "add_eos_token"),
        ("bert-mean", {TRANSFORMER: {"transformer_task": "fill-mask"}}, "fill-mask"),
        ("bert-mean", {TRANSFORMER: ONLY_TEXT}, "method_output_name"),
        ("bert-mean", {MODEL: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ("bert-mean", {MODEL: {"default_prompt_name": "missing"}}, "default_prompt_name"),
        ("bert-mean", {"2_Normalize/config.json": {"module_input_name": "token_embeddings"}}, "module_input_name"),
        ("bert-mean", {"adapter_config.json": {}}, "adapter_config"),
        ("bert-cross", {"config.json": {"sbert_ce_default_activation_function": "own.Identity"}}, "own.Identity"),
        ("bert-cross", {"tokenizer_config.json": {"chat_template": "{{ messages }}"}}, "chat template"),
    ],
    ids=str,
)
def test_a_key_that_would_change_the_answer_and_is_not_honoured_is_refused_by_name(with_files, name, files, named):
    with pytest.raises(StartError, match=named):
        read_checkpoint(with_files(name, files))


def test_a_batch_notices_another_length_of_truncation_and_keeps_its_results_if_truncation_is_only_turned_on(with_files):
    checkpoint = read_checkpoint(with_files("bert-mean", {}))
    settings = [Settings("model", truncate_prompt_tokens=length) for length in (None, -1, 16)]
    refusing, fitting, shorter = (model_digest(checkpoint, each) for each in settings)
    assert refusing == fitting != shorter
