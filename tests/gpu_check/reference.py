"""transformers, as the oracle of the engine's answers and as the baseline of its speed."""

import time

import torch
import transformers
from safetensors.torch import load_file

from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.weights.adapters import ADAPTER_WEIGHTS, PEFT_PREFIX
from chairlift.kernels.weight import Weight
from tests.gpu_check.card import DTYPE, sized
from tests.gpu_check.cases import Figure
from tests.support.checkpoints import reference_logprobs
from tests.support.engines import ON_GPU

MAX_ERROR_RATIO = 2  # Of our mean error to that of transformers, when both compute in 16 bits.
OUTPUT_PROJECTIONS = ("o_proj.weight", "down_proj.weight")


def load(card, folder, dtype, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).to(card.device.where)


def load_exact(card, folder, quantize=None, adapter=None):
    """In float32, with the very weights that the engine has after quantizing, and with the adapter added in."""
    model = load(card, folder, torch.float32, attn_implementation="eager", experts_implementation="eager")
    weights = {name: parameter.data for name, parameter in model.named_parameters() if parameter.dim() == 2}
    if quantize:
        formats = DenseFormats.chosen_by(DTYPE, quantize)
        for name, weight in weights.items():
            in_layer = formats.outputs if name.endswith(OUTPUT_PROJECTIONS) else formats.inputs
            weight.copy_(Weight.dense(weight).convert(in_layer if "_proj" in name else formats.vocabulary).dequantize())
    if adapter:  # The random adapters have a scale of one.
        matrices = load_file(adapter / ADAPTER_WEIGHTS)
        for name, weight in weights.items():
            prefix = PEFT_PREFIX + name.removesuffix("weight")
            if f"{prefix}lora_A.weight" in matrices:
                weight += (matrices[f"{prefix}lora_B.weight"] @ matrices[f"{prefix}lora_A.weight"]).to(weight.device)
    return model


def compare_answers(name, model, answers):
    """transformers reads each of our answers, in float32 and then in 16 bits. This leaves `model` in 16 bits.

    Near ties can fall either way, so a greedy token may differ from transformers' by as much as rounding explains.
    """

    def logprobs():
        return torch.cat([reference_logprobs(model, each.prompt_token_ids, each.token_ids) for each in answers])

    exact = logprobs()
    for parameter in model.parameters():  # RoPE's frequencies are a buffer, and stay in float32.
        parameter.data = parameter.data.to(DTYPE)
    rounded = logprobs()

    likeliest = torch.tensor([top for answer in answers for top in answer.top_logprobs], dtype=torch.float64)
    ids = likeliest[..., 0].long()
    our_errors = (likeliest[..., 1] - exact.gather(1, ids)).abs()
    their_errors = (rounded - exact).gather(1, ids).abs()
    ratio = float(our_errors.mean() / their_errors.mean())
    yield Figure(
        name=f"{name} error in log-probabilities",
        value=ratio,
        unit="times transformers'",
        error="" if ratio <= MAX_ERROR_RATIO else f"it is {ratio:.1f} times that of transformers in 16 bits",
        details=f"The mean errors are {our_errors.mean():.4f} and {their_errors.mean():.4f}.",
    )

    if answers[0].options.temperature == 0:
        tokens = torch.tensor([token for answer in answers for token in answer.token_ids])
        shortfalls = exact.amax(1) - exact[range(len(tokens)), tokens]
        unexplained = int((shortfalls > 2 * MAX_ERROR_RATIO * their_errors.max()).sum())
        yield Figure(
            name=f"{name} tokens equal to transformers'",
            value=100 * float((shortfalls == 0).double().mean()),
            unit="%",
            error=f"{unexplained} of {len(tokens)} differ by more than rounding explains" if unexplained else "",
        )


def load_for_speed(card, folder):
    """Our kernels turn this faster kind of sum off, for their whole process."""
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    return load(card, folder, DTYPE)


def generation_config(temperature, length, **options):
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    return transformers.GenerationConfig(max_new_tokens=length, eos_token_id=-1, pad_token_id=0, **sampling, **options)


def speed_with_static_cache(card, folder, jobs):
    """Output tokens a second for jobs of one size, with the decode step compiled and in a CUDA graph."""
    model = load_for_speed(card, folder)
    job = jobs[0]
    compiling = transformers.CompileConfig(backend=sized("inductor", toy="eager"), mode=sized("reduce-overhead", None))
    compiling._compile_all_devices = not ON_GPU
    config = generation_config(job.temperature, job.max_tokens, compile_config=compiling)
    prompts = torch.tensor([each.prompt for each in jobs], device=model.device)
    # With a new cache for each run, as `generate` would make, each run would record its graph again.
    cache = transformers.StaticCache(model.config, max_cache_len=len(job.prompt) + job.max_tokens)

    def speed():
        cache.reset()
        began = time.perf_counter()
        tokens = model.generate(prompts, config, attention_mask=torch.ones_like(prompts), past_key_values=cache).cpu()
        return (tokens.numel() - prompts.numel()) / (time.perf_counter() - began)

    best = max(speed() for _ in range(3))  # The first run compiles, and the second may still record graphs.
    if not hasattr(model, "_compiled_call"):
        raise RuntimeError("transformers did not compile the model")
    return best


def speed_with_continuous_batching(card, folder, jobs):
    """Output tokens a second, after a warm-up. `generate_batch` takes one length for all, so it gets the mean."""
    model = load_for_speed(card, folder)
    small = {"continuous_batching_config": transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)}

    def generate(prompts, length):
        return model.generate_batch(prompts, generation_config(jobs[0].temperature, length), **sized({}, small))

    generate([[1, 2]], length=2)
    results = generate([job.prompt for job in jobs], length=sum(job.max_tokens for job in jobs) // len(jobs)).values()
    if len(results) < len(jobs) or any(each.error for each in results):
        raise RuntimeError("generate_batch did not finish every request")
    seconds = max(each.lifespan[1] for each in results) - min(each.lifespan[0] for each in results)
    return sum(len(each.generated_tokens) for each in results) / seconds
