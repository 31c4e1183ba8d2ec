"""Embedders and rerankers with random weights, and how to run them here and in sentence-transformers."""

import itertools
import json
from array import array

import torch
import transformers
from msgspec import Raw, msgpack
from tokenizers import Tokenizer, processors

from chairlift.engine.encoded import PackedRequest
from chairlift.engine.messages import GenerateTask
from chairlift.engine.runner.startup import start_runner
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings
from chairlift.engine.text.pooling_prompts import PoolingPromptEncoder
from chairlift.engine.text.vocabulary import load_tokenizer
from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.support.checkpoints import END, START, edit_json, save_tokenizer

QUERY = "What is a lift?"
SHAPE = {
    "vocab_size": 260,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 130,
    "num_labels": 1,
}
FAMILY_FIELDS = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0},
}
PAIR_TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}Relevant?"
POOLING = {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": False}
MEAN = {"Pooling": POOLING | {"pooling_mode_mean_tokens": True}}
# The family, transformers' class, and the modules after the Transformer with their configs.
POOLING_MODELS = {
    "bert-mean": ("bert", "AutoModel", MEAN | {"Normalize": {}}),
    "bert-cross": ("bert", "AutoModelForSequenceClassification", {}),
    "xlm-roberta-cls": ("xlm-roberta", "AutoModel", {"Pooling": {"embedding_dimension": 48, "pooling_mode": "cls"}}),
    "xlm-roberta-cross": ("xlm-roberta", "AutoModelForSequenceClassification", {}),
    "qwen3-last": ("qwen3", "AutoModel", {"Pooling": POOLING | {"pooling_mode_lasttoken": True}, "Normalize": {}}),
    "qwen3-yes-no": ("qwen3", "AutoModelForCausalLM", {"LogitScore": {"true_token_id": 121, "false_token_id": 110}}),
    "qwen3-cross": ("qwen3", "AutoModelForSequenceClassification", {}),
}


def save_pooling_model(name, folder):
    family, model_class, modules = POOLING_MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILY_FIELDS[family])
    model = getattr(transformers, model_class).from_config(config)
    for parameter_name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data.normal_(1.0 if parameter_name.lower().endswith("norm.weight") else 0.0, 0.3)
        else:
            parameter.data.normal_(0, 1.2 / parameter.shape[-1] ** 0.5)
    model.save_pretrained(folder)
    save_pair_tokenizer(folder, family)
    if modules:
        save_modules(folder, modules)
    if name == "qwen3-yes-no":
        save_reranker_files(folder)
    return folder


def save_pair_tokenizer(folder, family):
    save_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    single, pair = {
        "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
        "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
        "qwen3": ("$A </s>", "$A $B </s>"),
    }[family]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<s>", START), ("</s>", END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    edit_json(
        folder / "tokenizer_config.json",
        remove=["chat_template"],
        tokenizer_class="PreTrainedTokenizerFast",
        pad_token="\u0100",
        model_max_length=128,
        model_input_names=inputs,
    )
    if family == "qwen3" and "Model" not in (folder / "config.json").read_text():
        (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)


def save_modules(folder, modules):
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (module, config) in enumerate(modules.items(), start=1):
        package = "cross_encoder.modules" if module == "LogitScore" else "models"
        path = f"{index}_{module}"
        kind = f"sentence_transformers.{package}.{module}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": kind})
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))


def save_reranker_files(folder):
    """As Qwen3's rerankers have them."""
    output = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": output, "message": output | {"format": "flat"}},
        "module_output_name": "causal_logits",
    }
    model = {"model_type": "CrossEncoder", "prompts": {"query": "Judge."}, "default_prompt_name": "query"}
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(model))


class LocalPooler:
    """The real tokenizer, scheduler and runner in one process."""

    def __init__(self, folder, **settings):
        settings = Settings.checked(model=folder, **{"device": "cpu"} | settings)
        checkpoint = read_checkpoint(folder)
        self.task = checkpoint.task
        self._encoder = PoolingPromptEncoder(checkpoint, load_tokenizer(folder), settings)
        self._runner, capacity = start_runner(checkpoint, settings)
        self.scheduler = Scheduler(capacity, settings, lambda event, **_: None, run_ahead=False)
        self._clock = itertools.count()

    def add(self, texts, **options):
        """Their requests are numbered from 1."""
        options |= {"task": self.task} | ({"query": QUERY} if self.task == "rerank" else {})
        for number, text in enumerate(texts, start=1):
            task = GenerateTask(number, Raw(msgpack.encode(text)), Raw(msgpack.encode(options)), seed=0)
            self.scheduler.add(PackedRequest.pack(self._encoder.encode(task)), next(self._clock))

    def launch(self):
        if step := self.scheduler.schedule(next(self._clock)):
            self._runner.launch(step)
        return step

    def finish(self):
        """The answers, by request."""
        pooled = {}
        while self.scheduler.in_flight or self.launch():
            (result,) = self._runner.collect(wait=True)
            pooled |= self.scheduler.commit(result, next(self._clock)).pooled
        assert not self.scheduler.cache.pool.held
        return {number: array("f", values).tolist() for number, values in pooled.items()}

    def pool(self, texts, **options):
        self.add(texts, **options)
        pooled = self.finish()
        return torch.tensor([pooled[number] for number in range(1, len(texts) + 1)])


def reference(folder, task, texts, query=QUERY):
    from sentence_transformers import CrossEncoder, SentenceTransformer  # It takes seconds to import.

    if task == "embed":
        return SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True)
    pairs = [(query, text) for text in texts]
    return CrossEncoder(str(folder), device="cpu").predict(pairs, convert_to_tensor=True)[:, None]
