"""The routes of embedders and rerankers: OpenAI's embeddings, Cohere's embed and rerank, and vLLM's own routes.

Each route has a `Dialect`, which reads its body into an `ApiCall`. The call names the responder that writes its reply.
"""

import base64
import functools
import struct
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from chairlift.engine.api.dialect import ApiCall, Dialect, WholeResponder
from chairlift.engine.api.fields import Fields, without_nulls
from chairlift.engine.api.json_pieces import Json, LongList
from chairlift.engine.api.openai.completions import MAX_PROMPTS, read_prompts
from chairlift.engine.api.openai.errors import error_body
from chairlift.engine.api.replies import BufferedChoice, Reply
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import OPTIONS_BY_POOLING_TASK, TaskName

EncodeOutput = Callable[[bytes], Any]  # Converts the engine's float32 bytes to the value in the response.
# Both tables map to the format characters of the `struct` module.
BYTE_ORDERS = {"native": "=", "little": "<", "big": ">"}
NUMBER_FORMATS = {"float32": "f", "float16": "e"}
OLDER_ACTIVATION_NAMES = ("normalize", "activation", "softmax")  # vLLM's earlier names for `use_activation`.
ONLY_TEXT = "only texts can be embedded"


class TextObject(Struct):
    text: str


class TemplateArguments(Struct, forbid_unknown_fields=True):
    instruction: str | None = None


Texts = Annotated[list[str | TextObject], Meta(min_length=1, max_length=MAX_PROMPTS)]


def read_embeddings(body: Json) -> ApiCall:
    fields = Fields(body)
    make_responder = functools.partial(ListResponder, "embedding", "embedding", take_encoding(fields))
    return make_call(fields, "embed", take_input(fields), {}, make_responder)


def read_pooling(body: Json) -> ApiCall:
    fields = Fields(body)
    fields.take("task", Literal["embed"])
    make_responder = functools.partial(ListResponder, "pooling", "data", take_encoding(fields))
    return make_call(fields, "embed", take_input(fields), {}, make_responder)


def read_cohere_embed(body: Json) -> ApiCall:
    fields = Fields(body)
    fields.refuse({"images": ONLY_TEXT, "inputs": f"{ONLY_TEXT}. Give them as `texts`"})
    texts = take_texts(fields, "texts")
    types = fields.take("embedding_types", list[Literal["float", "base64", "binary", "ubinary"]]) or ["float"]
    truncation_mode = fields.take("truncate", Literal["NONE", "START", "END"], "END")
    if truncation_mode == "NONE":
        fields.refuse({"max_tokens": "it truncates the texts, so `truncate` must be START or END"})
    options = {
        "truncation": truncation_mode != "NONE",
        "truncation_side": "left" if truncation_mode == "START" else "right",
        "truncate_prompt_tokens": fields.take("max_tokens", Annotated[int, Meta(ge=1)]),
        "dimensions": fields.take("output_dimension", int),
    }
    return make_call(fields, "embed", texts, options, functools.partial(CohereEmbedResponder, types, texts))


def read_rerank(body: Json) -> ApiCall:
    """A document that is too long is truncated, as in Cohere's and Jina's APIs."""
    fields = Fields(body)
    texts = take_texts(fields, "documents")
    if fields.take("rank_fields", list[str], ["text"]) != ["text"]:
        raise RequestError.invalid("rank_fields", "only the field `text` of a document can be ranked")
    if fields.take("max_chunks_per_doc", int, 1) != 1:
        raise RequestError.invalid("max_chunks_per_doc", "a document is scored as one chunk. Split it yourself")
    fields.refuse({"relevant_spans": "this field is not supported"})
    top_n = fields.take("top_n", Annotated[int, Meta(ge=0)]) or len(texts)
    echoed_texts = texts if fields.take("return_documents", bool, True) else []
    options = {"truncation": True, "instruction": take_template_instruction(fields)}
    return make_call(fields, "rerank", texts, options, functools.partial(RerankResponder, top_n, echoed_texts))


def read_score(body: Json) -> ApiCall:
    """One query is scored against every document. Several queries are paired with the documents in order."""
    fields = Fields(body)
    queries = take_texts(fields, "queries", "text_1", "data_1")
    documents = take_texts(fields, "documents", "text_2", "data_2", "items")
    options = {"instruction": take_template_instruction(fields)}
    prompts: list[Any] = documents
    if len(queries) == 1:
        options["query"] = queries[0]
    elif len(queries) == len(documents):
        prompts = list(zip(queries, documents, strict=True))
    else:
        raise RequestError.invalid("queries", f"give one query, or one for each of the {len(documents)} documents")
    make_responder = functools.partial(ListResponder, "score", "score", lambda pooled: as_floats(pooled)[0])
    return make_call(fields, "rerank", prompts, options, make_responder)


def make_call(
    fields: Fields, task: TaskName, prompts: list[Any], options: Json, make_responder: Callable[[Reply], WholeResponder]
) -> ApiCall:
    """`options` come from the route's own fields. An engine option that the body gives directly overrides them."""
    model = fields.take("model", str)
    fields.refuse({"stream": "this route cannot stream"})
    for name in OLDER_ACTIVATION_NAMES:
        options = options | {"use_activation": fields.take(name, bool, options.get("use_activation"))}
    options = without_nulls(options) | fields.take_options(OPTIONS_BY_POOLING_TASK[task])
    return ApiCall(
        model=model,
        prompts=prompts,
        options=options | {"task": task},
        stream=False,
        make_responder=make_responder,
        ignored_fields=fields.ignored,
    )


def take_input(fields: Fields) -> list[Any]:
    fields.refuse({"messages": f"{ONLY_TEXT}. Give them as `input`"})
    return read_prompts(fields.remaining.pop("input", None))


def take_texts(fields: Fields, *names: str) -> list[str]:
    """Reads a text or a list of texts, from a field that has any of these names."""
    name = next((name for name in names if name in fields.remaining), names[0])
    if fields.remaining.get(name, []) == []:
        raise RequestError.invalid(name, "it must be a text, or a list of one or more texts")
    given = fields.take(name, str | Texts)
    return [given] if isinstance(given, str) else [each if isinstance(each, str) else each.text for each in given]


def take_template_instruction(fields: Fields) -> str | None:
    """vLLM takes a reranker's instruction as a variable of its chat template too."""
    arguments: TemplateArguments = fields.take("chat_template_kwargs", TemplateArguments, TemplateArguments())
    return arguments.instruction


def take_encoding(fields: Fields) -> EncodeOutput:
    is_base64 = fields.take("encoding_format", Literal["float", "base64"]) == "base64"
    byte_order = BYTE_ORDERS[fields.take("endianness", Literal["native", "little", "big"], "native")]
    number_format = NUMBER_FORMATS[fields.take("embed_dtype", Literal["float32", "float16"], "float32")]

    def as_converted_base64(pooled: bytes) -> str:
        values = as_floats(pooled)
        return as_base64(struct.pack(f"{byte_order}{len(values)}{number_format}", *values))

    if not is_base64:
        return as_floats
    return as_base64 if number_format == "f" and byte_order != ">" else as_converted_base64


def as_floats(pooled: bytes) -> list[float]:
    return array("f", pooled).tolist()


def as_base64(pooled: bytes) -> str:
    return base64.b64encode(pooled).decode()


def as_sign_bits(pooled: bytes, offset: int = 0) -> list[int]:
    """A bit for each value, which is 1 if the value is positive. Each byte, highest bit first, has `offset` added."""
    bits = "".join("1" if value > 0 else "0" for value in as_floats(pooled))
    return [int(bits[start : start + 8].ljust(8, "0"), 2) + offset for start in range(0, len(bits), 8)]


COHERE_ENCODINGS: dict[str, EncodeOutput] = {
    "float": as_floats,
    "base64": as_base64,
    "ubinary": as_sign_bits,
    "binary": functools.partial(as_sign_bits, offset=-128),
}


@dataclass(frozen=True)
class ListResponder:
    """Answers as OpenAI's embeddings do, with an object for each prompt."""

    object_name: str  # Each item's "object".
    value_name: str  # The key under which an item holds its embedding or score.
    encode: EncodeOutput
    reply: Reply

    def whole(self, choices: list[BufferedChoice]) -> Json:
        return {
            "id": f"embd-{self.reply.id}",
            "object": "list",
            "created": self.reply.created,
            "model": self.reply.model,
            "data": LongList([self._item(choice)] for choice in choices),
            "usage": usage_of(self.reply),
        }

    def _item(self, choice: BufferedChoice) -> Json:
        return {"object": self.object_name, "index": choice.prompt, self.value_name: self.encode(choice.delta.pooled)}


@dataclass(frozen=True)
class CohereEmbedResponder:
    types: list[str]
    texts: list[str]
    reply: Reply

    def whole(self, choices: list[BufferedChoice]) -> Json:
        def encoded_as(name: str) -> LongList:
            return LongList([COHERE_ENCODINGS[name](choice.delta.pooled)] for choice in choices)

        return {
            "id": f"embd-{self.reply.id}",
            "response_type": "embeddings_by_type",
            "model": self.reply.model,
            "embeddings": {name: encoded_as(name) for name in self.types},
            "texts": LongList([text] for text in self.texts),
            "meta": {"api_version": {"version": "2"}, "billed_units": {"input_tokens": self.reply.usage.prompt_tokens}},
        }


@dataclass(frozen=True)
class RerankResponder:
    top_n: int
    documents: list[str]  # Empty if the response should not repeat the documents.
    reply: Reply

    def whole(self, choices: list[BufferedChoice]) -> Json:
        scores = array("f", b"".join(choice.delta.pooled for choice in choices))
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self.top_n]
        return {
            "id": f"rerank-{self.reply.id}",
            "model": self.reply.model,
            "results": LongList([self._result(index, scores[index])] for index in best),
            "usage": usage_of(self.reply),
        }

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self.documents:
            result["document"] = {"text": self.documents[index]}
        return result


def usage_of(reply: Reply) -> Json:
    return {"prompt_tokens": reply.usage.prompt_tokens, "total_tokens": reply.usage.prompt_tokens}


def make_dialect(read_call: Callable[[Json], ApiCall], prompt_field: str) -> Dialect:
    """The dialect's errors say `prompt_field` where the engine's say `prompt`."""
    renamed_error_body = functools.partial(error_body, field_names={"prompt": prompt_field})
    return Dialect(read_call=read_call, error_body=renamed_error_body, generates=False)


EMBEDDINGS = make_dialect(read_embeddings, "input")
POOLING = make_dialect(read_pooling, "input")
COHERE_EMBED = make_dialect(read_cohere_embed, "texts")
RERANK = make_dialect(read_rerank, "documents")
SCORE = make_dialect(read_score, "documents")
