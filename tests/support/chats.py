"""Chat templates of our own in each family's syntax, and a tokenizer that has all of their markers."""

import json
from typing import NamedTuple

import msgspec
from msgspec import Raw
from tokenizers import Tokenizer

from chairlift import Delta
from chairlift.engine.messages import GenerateTask
from chairlift.engine.settings import Settings
from chairlift.engine.text.prompts import PromptEncoder
from chairlift.engine.text.streams import TextStream
from chairlift.engine.text.vocabulary import Vocabulary, load_tokenizer
from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.support.checkpoints import END

PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # Ids 258 to 261.
SPECIAL_MARKERS = [
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|python_tag|>",
    "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]",
    "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>",
]  # fmt: skip


class Dialect(NamedTuple):
    """Jinja for a message `m`, with `f` for the function of its call `c`."""

    call: str
    thinking: str = ""
    before_calls: str = ""
    between: str = ""
    after_calls: str = ""
    macros: str = ""
    has_text_beside_calls: bool = True

    @property
    def template(self):
        return (
            self.macros + "{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}{{ eos_token }}{% endif %}"
            "{% for m in messages %}{{ m.role }}:{{ m.tool_call_id }} "
            "{% if m.reasoning_content %}" + self.thinking + "{% endif %}{{ m.content or '' }}"
            "{% if m.tool_calls %}" + self.before_calls + "{% for c in m.tool_calls %}{% set f = c.function %}"
            + self.call + "{% if not loop.last %}" + self.between + "{% endif %}{% endfor %}" + self.after_calls
            + "{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {{ opening }}{% endif %}"
        )  # fmt: skip


NL = "{{ '\\n' }}"
THINK = f"<think>{NL}{{{{ m.reasoning_content }}}}{NL}</think>{NL}{NL}"
MISTRAL_THINK = "[THINK]{{ m.reasoning_content }}[/THINK]"
AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
NINE = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
ONLY_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
XML_VALUE = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, each in v | dictsort %}{{ k }}:{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for each in v %}{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
DIALECTS = {
    "hermes": Dialect(f"<tool_call>{NL}{AS_JSON}}}{NL}</tool_call>", THINK, "{{ '\\n' if m.content }}", NL),
    "hermes_list": Dialect(AS_JSON + "}", THINK, "<tool_call>[", ", ", "]</tool_call>"),
    "xml": Dialect(
        f"<tool_call>{NL}<function={{{{ f.name }}}}>{NL}"
        f"{{% for k, v in f.arguments | items %}}<parameter={{{{ k }}}}>{NL}"
        f"{XML_VALUE}{NL}</parameter>{NL}{{% endfor %}}</function>{NL}</tool_call>",
        THINK, "{{ '\\n\\n' if m.content }}", NL,
    ),
    "gemma4": Dialect(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        f"<|channel>thought{NL}{{{{ m.reasoning_content }}}}{NL}<channel|>", macros=GEMMA_VALUE,
    ),
    "mistral": Dialect(NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", MISTRAL_THINK),
    "mistral_ids": Dialect(NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral_list": Dialect(NINE + AS_JSON + ', "id": "{{ c.id }}"}', "", "[TOOL_CALLS][", ", ", "]"),
    "functionary": Dialect("<function={{ f.name }}>{{ f.arguments | tojson }}</function>"),
    "llama": Dialect(AS_JSON.replace('"arguments"', '"parameters"') + "}", "", ONLY_ONE, has_text_beside_calls=False),
}  # fmt: skip

# Like gpt-oss's own, it renders only a message's first call, and refuses text beside both a call and thinking.
HARMONY_TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort }}<|end|>{{ tools | tojson if tools }}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{{ raise_exception('not both') if m.content and m.thinking }}{% if m.content or m.thinking %}"
    "<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|><|start|>assistant{% endif %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

# Like Gemma 4's own, it writes a message's calls, their results and then its text. It drops a result that follows no
# call, and thinking from before the user's last message.
TEXT_AFTER_RESULTS = (
    GEMMA_VALUE + "{% for m in messages %}{% set later = messages[loop.index:] %}"
    "{% if m.role != 'tool' %}{{ m.role }}: "
    "{% if m.reasoning_content and 'user' not in later | map(attribute='role') %}" + DIALECTS["gemma4"].thinking
    + "{% endif %}{% for c in m.tool_calls %}{% set f = c.function %}" + DIALECTS["gemma4"].call + "{% endfor %}"
    "{% for r in later if m.tool_calls %}{% if r.role != 'tool' %}{% break %}{% endif %}{{ r.content }}{% endfor %}"
    "{{ m.content + '|' if m.content }}{% endif %}{% endfor %}"
)  # fmt: skip


def teach_markers(folder, template):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(PLAIN_MARKERS)
    tokenizer.add_special_tokens(SPECIAL_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def tool(name, properties=None, required=(), **more):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "description": f"The {name}.", "parameters": parameters}}


def as_message(whole):
    """What a client sends back."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in whole.tool_calls or ()
    ]
    return {"role": "assistant", "content": whole.text or None, "reasoning": whole.reasoning, "tool_calls": calls}


def calls_of(whole):
    return [(call.name, json.loads(call.arguments)) for call in whole.tool_calls or ()]


class TextSide:
    """All that the tokenizer and the detokenizer do for a model, with no engine between them."""

    def __init__(self, folder, **settings):
        self.checkpoint = read_checkpoint(folder, chat_template_file=settings.get("chat_template"))
        self.tokenizer = load_tokenizer(folder)
        self.encoder = PromptEncoder(self.checkpoint, self.tokenizer, Settings.checked(model=folder, **settings))
        self._vocabulary = Vocabulary(self.tokenizer)

    def encode(self, prompt, **options):
        prompt, options = (Raw(msgspec.msgpack.encode(each)) for each in (prompt, options))
        return self.encoder.encode(GenerateTask(1, prompt, options, seed=5))

    def render(self, prompt, **options):
        return self.tokenizer.decode(self.encode(prompt, **options).prompt, skip_special_tokens=False)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def open_stream(self, request):
        return TextStream(request, 0, self._vocabulary)

    def parse(self, request, text, piece=1, finish_reason="stop"):
        """The whole answer, if the model wrote this text in steps of `piece` tokens."""
        tokens = self.ids(text)
        if finish_reason == "stop":
            tokens.append(END)
        stream = self.open_stream(request)
        whole = Delta(0, "", [])
        for start in range(0, len(tokens), piece):
            last = start + piece >= len(tokens)
            whole.extend(stream.push(tokens[start : start + piece], finish_reason if last else None))
            if whole.finish_reason:
                break
        stream.check(whole.finish_reason)
        return whole

    def cut_everywhere(self, request, text, shortest=1):
        """The answers if `max_tokens` cut this text after each of its tokens, which came singly or all at once."""
        tokens = self.ids(text)
        for count in range(shortest, len(tokens)):
            start = self.tokenizer.decode(tokens[:count], skip_special_tokens=False)
            yield from (self.parse(request, start, piece, finish_reason="length") for piece in (1, 10_000))
