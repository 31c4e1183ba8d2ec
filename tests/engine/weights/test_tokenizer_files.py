"""The files beside tokenizer.json, against the tokenizer that transformers makes of them."""

import json
import random
import shutil

import llguidance
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from chairlift import StartError
from chairlift.engine.text.vocabulary import Vocabulary, load_tokenizer
from chairlift.engine.weights.checkpoint import read_checkpoint, read_tokenizer_json
from tests.support.checkpoints import END, edit_json

WORDS = ["<think>", "</think>", "<tool>", "<|end|>", "[X]", "a"]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def write_random_files(folder, dice):
    words = dice.sample(WORDS, len(WORDS))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    tokens_map = {}
    older_ids = {}
    if dice.random() < 0.6:
        ids = dice.sample(range(END + 1, END + 9), 3)
        declared = {END: "</s>"} | {number: words.pop() for number in ids}
        config["added_tokens_decoder"] = {
            number: {"content": text} | {flag: dice.random() < 0.5 for flag in ("special", "lstrip", "rstrip")}
            for number, text in declared.items()
        }
    else:
        older_ids = {words.pop(): END + 2, words.pop(): END + 1}
        tokens_map = {"eos_token": {"content": words.pop(), "normalized": False}}
    config["pad_token"] = dice.choice([None, *words])
    config |= dice.choice([{}, {"additional_special_tokens": words}, {"extra_special_tokens": {"map_token": words[0]}}])
    for name, fields in {
        "tokenizer_config": config,
        "special_tokens_map": tokens_map,
        "added_tokens": older_ids,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))


def test_tokens_that_only_the_other_files_have_get_the_ids_and_flags_that_transformers_gives(folder):
    text = "".join(f"x {word} y{word}" for word in [*WORDS, "</s>"])
    for seed in range(40):
        write_random_files(folder, random.Random(seed))
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        ours = load_tokenizer(folder)
        assert ours.encode(text).ids == theirs.encode(text), seed
        assert ours.get_added_tokens_decoder() == theirs.added_tokens_decoder, seed
        checkpoint = read_checkpoint(folder)
        assert checkpoint.special_tokens == theirs.special_tokens_map, seed
        assert theirs.eos_token_id in checkpoint.eos_token_ids, seed


def test_such_a_token_is_written_as_text_and_known_to_grammars_if_the_model_has_an_embedding_for_it(folder):
    declared = {END + 1: {"content": "<think>"}, END + 2: {"content": "<beyond>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=declared)
    edit_json(folder / "config.json", vocab_size=END + 2)
    tokenizer = load_tokenizer(folder)
    assert Vocabulary(tokenizer)[END + 1] == b"<think>"
    assert tokenizer.encode("<beyond>", add_special_tokens=False).ids == list(b"<beyond>")
    assert llguidance.LLTokenizer(read_tokenizer_json(folder), END + 2, [END]).tokenize_str("<think>") == [END + 1]


def assert_encodes_as_transformers(folder, tokenizer, config, text):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert load_tokenizer(folder).encode(text).ids == transformers.AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str)
def test_a_llama_tokenizer_puts_its_spaces_where_transformers_does(model_type, options, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("▁", "a")]))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(pieces[:3])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_encodes_as_transformers(tmp_path, tokenizer, {"tokenizer_class": "LlamaTokenizer"} | options, "a</s>a<s> a")


@pytest.mark.parametrize(
    "options", [{}, {"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}], ids=str
)
def test_a_bert_tokenizer_normalizes_as_its_config_says(options, tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "É", "é", "e", "山", "##山"]
    tokenizer = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=not options.get("do_lower_case", True))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert_encodes_as_transformers(tmp_path, tokenizer, options, "É 山山")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"added_tokens_decoder": {"first": {}}}, "Cannot read the tokenizer"),
        ({"pad_token": {"text": "<pad>"}}, "special tokens .* are not valid"),
    ],
)
def test_a_tokenizer_config_that_cannot_be_honoured_is_refused(fields, message, folder):
    edit_json(folder / "tokenizer_config.json", **fields)
    with pytest.raises(StartError, match=message):
        read_checkpoint(folder)
