"""Times a draft head whose acceptance rate is chosen, on a GGUF file with the shape and types of Qwen3.5-4B in Q4_K_M.

`write FOLDER` makes the files, which llama.cpp also runs. `time URL` measures any OpenAI-compatible server.

The weights are random, and every layer's output has a scale of zero, so a token's embedding alone decides the next
token. The tokens follow each other in one long cycle, which n-grams cannot guess. An embedding holds three codes: the
token's own, which the LM head reads, and one for each of two heads. A head's code is another token's wherever that head
shall be wrong. So a head is as sure of its wrong guesses as of its right ones, unlike a trained head.
"""

import hashlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy
import openai
import torch
import typer

from tests.support.gguf_files import BYTE_VOCABULARY, SCALES, quantize, write_gguf

VOCABULARY, HIDDEN, MLP, VALUES = 248_320, 2560, 9216, 4096
CODE = 768  # The elements of one code. They are whole blocks of Q6_K, so codes are copied as bytes.
# Text stays in the cycle that it starts in. The second stands for a language whose tokens come late in the vocabulary.
CYCLES = {"early": range(1000, 32_000), "late": range(100_000, 240_000)}
KEYS = {
    "context_length": 8192, "embedding_length": HIDDEN, "feed_forward_length": MLP, "attention.head_count": 16,
    "attention.head_count_kv": 4, "attention.key_length": 256, "attention.value_length": 256,
    "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e7, "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16,
    "ssm.time_step_rank": 32, "ssm.inner_size": VALUES, "full_attention_interval": 4, "nextn_predict_layers": 1,
}  # fmt: skip

app = typer.Typer()


def matrix(rows, inputs, type_name="Q4_K", is_output=False):
    """32 random rows, repeated. A projection back to the residual stream has scales of zero."""
    data = quantize(torch.empty(32, inputs), type_name)
    if is_output:
        blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1])
        for byte in SCALES[type_name]:
            blocks[:, byte : byte + 2] = 0
    return numpy.tile(data, (rows // 32, 1)), type_name


def vector(*shape, value=1.0):
    return numpy.full(shape, value, numpy.float32), "F32"


def layer(index, layers, has_attention):
    """As in llama.cpp's Q4_K_M, half of the layers have some matrices in 6 bits."""
    eighth = layers // 8
    larger = "Q6_K" if index < eighth or index >= 7 * eighth or (index - eighth) % 3 == 2 else "Q4_K"
    tensors = {
        "attn_norm": vector(HIDDEN), "post_attention_norm": vector(HIDDEN), "ffn_gate": matrix(MLP, HIDDEN),
        "ffn_up": matrix(MLP, HIDDEN), "ffn_down": matrix(HIDDEN, MLP, larger, is_output=True),
    }  # fmt: skip
    if has_attention:
        tensors |= {
            "attn_q": matrix(2 * VALUES, HIDDEN), "attn_k": matrix(1024, HIDDEN),
            "attn_v": matrix(1024, HIDDEN, larger), "attn_q_norm": vector(256), "attn_k_norm": vector(256),
            "attn_output": matrix(HIDDEN, VALUES, is_output=True),
        }  # fmt: skip
        return {f"blk.{index}.{name}.weight": tensor for name, tensor in tensors.items()}
    tensors |= {
        "attn_qkv": matrix(2 * VALUES, HIDDEN, larger), "attn_gate": matrix(VALUES, HIDDEN),
        "ssm_alpha": matrix(32, HIDDEN), "ssm_beta": matrix(32, HIDDEN), "ssm_conv1d": vector(2 * VALUES, 4, value=0.2),
        "ssm_norm": vector(128), "ssm_out": matrix(HIDDEN, VALUES, is_output=True),
    }  # fmt: skip
    unsuffixed = {f"blk.{index}.ssm_a": vector(32, value=-0.01), f"blk.{index}.ssm_dt.bias": vector(32)}
    return {f"blk.{index}.{name}.weight": tensor for name, tensor in tensors.items()} | unsuffixed


def head(layers, code_number):
    """An MTP head whose input projection moves one of the embedding's codes to where the LM head reads."""
    projection = torch.zeros(HIDDEN, 2 * HIDDEN)
    projection[:CODE, code_number * CODE : (code_number + 1) * CODE] = torch.eye(CODE)
    extras = {"eh_proj": (quantize(projection, "Q8_0"), "Q8_0")}
    extras |= dict.fromkeys(("enorm", "hnorm", "shared_head_norm"), vector(HIDDEN))
    return layer(layers, layers, True) | {f"blk.{layers}.nextn.{name}.weight": each for name, each in extras.items()}


def vocabulary_tensors(acceptance):
    random = numpy.random.default_rng(0)
    codes = quantize(torch.empty(VOCABULARY, CODE), "Q6_K")
    zeros = numpy.zeros((VOCABULARY, codes.shape[1] * (HIDDEN - CODE) // CODE), numpy.uint8)
    previous = numpy.arange(VOCABULARY)
    for cycle in CYCLES.values():
        order = random.permutation(cycle)
        previous[order] = numpy.roll(order, 1)
    wrong = numpy.roll(numpy.arange(VOCABULARY), 1)
    mostly_right = numpy.where(random.random(VOCABULARY) < acceptance, numpy.arange(VOCABULARY), wrong)
    embedding = numpy.hstack([codes, codes[mostly_right], codes[wrong], zeros[:, 2 * codes.shape[1] :]])
    lm_head = numpy.hstack([codes[previous], zeros])
    return {"token_embd.weight": (embedding, "Q6_K"), "output.weight": (lm_head, "Q6_K")}


@app.command()
def write(folder: Path, acceptance: float = 0.7, layers: int = 32):
    """Writes model.gguf, which holds a head with this acceptance rate, and never-right/mtp-model.gguf."""
    torch.manual_seed(0)
    tokens = BYTE_VOCABULARY["tokenizer.ggml.tokens"][:259]
    keys = {f"qwen35.{key}": value for key, value in (KEYS | {"block_count": layers + 1}).items()} | BYTE_VOCABULARY
    keys |= {
        "general.architecture": "qwen35",
        "tokenizer.ggml.tokens": tokens + [f"w{token}" for token in range(len(tokens), VOCABULARY)],
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3] + [1] * (VOCABULARY - 258),
    }
    keys |= {key: numpy.uint32(value) for key, value in keys.items() if type(value) is int}  # llama.cpp needs this.
    tensors = vocabulary_tensors(acceptance) | {"output_norm.weight": vector(HIDDEN)}
    for index in range(layers):
        tensors |= layer(index, layers, has_attention=index % 4 == 3)
    (folder / "never-right").mkdir(parents=True, exist_ok=True)
    write_gguf(folder / "model.gguf", keys, tensors | head(layers, code_number=1))
    write_gguf(folder / "never-right" / "mtp-model.gguf", keys, head(layers, code_number=2))


class Timed(NamedTuple):
    text: str
    first: float  # When the first token came, and the last, in seconds after the request.
    last: float


def time_answer(api, prompt, max_tokens):
    began = time.perf_counter()
    model = api.models.list().data[0].id
    chunks = api.completions.create(model=model, prompt=prompt, max_tokens=max_tokens, temperature=0, stream=True)
    pieces = [(time.perf_counter() - began, chunk.choices[0].text) for chunk in chunks if chunk.choices]
    return Timed("".join(text for _, text in pieces), first=pieces[0][0], last=pieces[-1][0])


@app.command("time")
def time_servers(
    urls: list[str],
    prompt_tokens: int = 16,
    max_tokens: int = 64,
    streams: int = 1,
    rounds: int = 3,
    cycle: str = "early",
    seed: int = 0,
):
    """The servers take turns in each round, so that all meet the same bandwidth. Equal digests mean equal texts."""
    random = numpy.random.default_rng(seed)
    apis = [openai.OpenAI(base_url=url, api_key="none") for url in urls]
    answers = {api: [] for api in apis}
    with ThreadPoolExecutor(streams) as threads:
        for _ in range(rounds):
            prompts = random.choice(CYCLES[cycle], (streams, prompt_tokens)).tolist()
            for api in apis:
                answers[api].append(list(threads.map(time_answer, [api] * streams, prompts, [max_tokens] * streams)))
    for url, bursts in zip(urls, answers.values(), strict=True):
        first = statistics.median(burst[0].first for burst in bursts)
        seconds = sum(max(each.last for each in burst) - min(each.first for each in burst) for burst in bursts)
        speed = rounds * streams * (max_tokens - 1) / seconds if max_tokens > 1 else 0
        digest = hashlib.sha256("".join(each.text for burst in bursts for each in burst).encode()).hexdigest()[:8]
        print(f"{url:28} {speed:7.2f} tokens/s  first after {first:.3f} s  {digest}")


if __name__ == "__main__":
    app()
