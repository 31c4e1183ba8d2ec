"""How the CPU engine scales with its threads. A machine with a GPU usually has many cores to measure that on."""

from chairlift import launch
from chairlift.engine.benchmark.workloads import Job, WorkloadRng
from chairlift.kernels.devices import usable_cores
from tests.gpu_check.card import sized
from tests.gpu_check.cases import Figure
from tests.gpu_check.engine_cases import send_jobs
from tests.gpu_check.models import saved_model

MODEL = "qwen3-0.6b"
SHORT_PROMPT = 16
LONG_PROMPT = sized(4096, toy=64)
ANSWER_LENGTH = sized(64, toy=4)


def thread_counts():
    """One thread is what the others are compared with, and all cores tell the most."""
    cores = usable_cores()
    return [count for count in dict.fromkeys([1, cores, 8, 4, 2]) if count <= cores]


def case_name(threads):
    return f"cpu {MODEL} on {threads} of {usable_cores()} cores"


def serve_on_cpu(threads, context):
    with launch(
        saved_model(context, MODEL),
        device="cpu",
        threads=threads,
        served_model_name=MODEL,
        speculate=False,
        kv_cache_tokens=4 * max(LONG_PROMPT, 256),
        log=context.scratch / "log",
    ) as client:
        for name, speed in speeds(client):
            yield Figure(name, speed, "tokens/s", peers=context.times_earlier("one core", case_name(1), name, speed))


def speeds(client):
    dice = WorkloadRng.of("cpu", 0, client.info().vocab_size)

    def send(streams, prompt_length, answer_length=ANSWER_LENGTH):
        jobs = [Job(dice.prompt(prompt_length), answer_length) for _ in range(streams)]
        return send_jobs(client.endpoint, jobs, [MODEL], options={})

    send(1, SHORT_PROMPT, answer_length=2)  # A warm-up.
    yield "one stream", send(1, SHORT_PROMPT)["output_tokens_per_s"]
    yield "eight streams", send(8, SHORT_PROMPT)["output_tokens_per_s"]
    long = send(1, LONG_PROMPT)
    prompt_seconds = long["first_token_ms"]["max"] / 1e3
    yield "long prompt", LONG_PROMPT / prompt_seconds
    yield "one stream after the long prompt", (ANSWER_LENGTH - 1) / (long["seconds"] - prompt_seconds)
