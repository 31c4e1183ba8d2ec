"""Every case, in the order in which they run: those that tell the most for their time come first."""

from functools import partial

from chairlift.kernels.gpu.cublas import MIN_DEQUANTIZED_ROWS
from chairlift.kernels.interface import Heads
from tests.gpu_check import attention, correct, cpu_cases, layers, products, reference
from tests.gpu_check.attention import attention_trials, heads_of
from tests.gpu_check.card import sized
from tests.gpu_check.cases import TIME_LIMIT, Case
from tests.gpu_check.disk_cases import store_and_read_back
from tests.gpu_check.encoder import encoder_trials
from tests.gpu_check.engine_cases import Setup, serve, serve_in_transformers
from tests.gpu_check.models import shape_of
from tests.gpu_check.products import FORMATS
from tests.gpu_check.sanitizer import sanitize
from tests.gpu_check.sweep import sweep
from tests.gpu_check.tower import tower_trials
from tests.gpu_check.trials import measure_limits, run_trials

SMALL = "qwen3-0.6b"
MEDIUM = "llama-3.2-1b"
LARGE = "llama-3.1-8b"
COMMON_FORMATS = ["int8", "fp8", "Q4_K", "AWQ", "MXFP4"]
WIDE_HEADS = sized(
    {"256": Heads(16, 4, 256), "256, with a window": Heads(8, 1, 256, window=512), "512": Heads(8, 1, 512)},
    toy={"64, with a window": Heads(2, 1, 64, window=16)},
)
PUBLISHED_FILTERS = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
# Two random models agree on no greedy token. At this temperature the noise that they share decides most draws.
AGREEING_DRAFTS = {"temperature": 3}
LONG_TIME_LIMIT = 300  # For the cases that compile the most, run under the sanitizer, or write the 8B model.
AROUND_CUBLAS_ROWS = [MIN_DEQUANTIZED_ROWS - 32, MIN_DEQUANTIZED_ROWS]  # They show where the switch should be.
SWEPT_ROWS = sized([64, 32, 16, 128, 256], toy=[20])
SWEPT_EXPERT_ROWS = sized([64, 4096, 1024, 512, 2048], toy=[20])  # An expert gets a sixteenth of them.


def all_cases(full):
    """`full` adds the cases that need the 8B model's 16 GB of files."""
    smoke = Setup([SMALL], workloads=[], is_compared=True, speculate=True)
    yield Case("smoke", "engine", partial(serve, smoke))
    yield from headline_cases()
    yield tests_case("kernels", correct.KERNEL_TESTS)
    yield from feature_cases()
    yield tests_case("engine", correct.ENGINE_TESTS)
    yield from sanitizer_cases("delta rule")
    if full:
        yield from large_model_cases()
    yield from common_kernel_cases()
    yield transformers_case(MEDIUM, "single")
    yield from sanitizer_cases("products", "attention", "other kernels")
    for threads in cpu_cases.thread_counts():
        yield Case(cpu_cases.case_name(threads), "cpu", partial(cpu_cases.serve_on_cpu, threads), LONG_TIME_LIMIT)
    yield from sweep_cases()
    yield transformers_case(MEDIUM, "32 streams")
    yield transformers_case(SMALL, "offline")
    yield from rarer_kernel_cases()
    if full:
        yield transformers_case(LARGE, "single")


def named_tests_case(expression):
    """The tests that pytest's own `-k` selects."""
    return tests_case(expression, ["-k", expression, *correct.KERNEL_TESTS, *correct.ENGINE_TESTS])


def tests_case(name, arguments):
    return Case(f"correct {name}", "tests", partial(correct.run_tests, arguments), LONG_TIME_LIMIT)


def kernel_case(subject, name, builders, **options):
    return Case(f"kernels {subject} {name}".strip(), subject, partial(run_trials, builders, **options))


def engine_case(*arguments, **options):
    setup = Setup(*arguments, **options)
    is_slow_to_start = LARGE in setup.models or setup.quantize or setup.draft  # A draft model is quantized too.
    time_limit = LONG_TIME_LIMIT if is_slow_to_start else TIME_LIMIT
    return Case(setup.name, "engine", partial(serve, setup), time_limit)


def attention_case(model):
    return kernel_case("attention", model, attention_trials(heads_of(shape_of(model))))


def projections_case(model, format_name, row_counts):
    builders = products.model_trials(shape_of(model), FORMATS[format_name], row_counts)
    return kernel_case("products", f"{model} in {format_name}, rows {' '.join(map(str, row_counts))}", builders)


def products_case(format_name):
    return kernel_case("products", f"in {format_name}", products.format_trials(FORMATS[format_name]))


def experts_case(format_name):
    return kernel_case("experts", f"in {format_name}", products.expert_trials(FORMATS[format_name]))


def headline_cases():
    """The figures that the engine is judged on, and the kernels that are most likely to be wrong or slow."""
    yield Case("kernels limits", "limits", measure_limits)
    yield engine_case([SMALL], ["offline", "single", "64 streams", "long", "poisson"])
    yield attention_case(SMALL)
    yield products_case("int4")
    yield experts_case("16 bits")
    yield kernel_case("delta rule", "", layers.delta_rule_trials(sized([(256, 1), (1, 2048)], toy=[(2, 1), (1, 20)])))
    yield engine_case([MEDIUM], ["single", "4 streams", "32 streams", "256 streams"], is_compared=True)


def feature_cases():
    compared = partial(engine_case, is_compared=True)
    yield compared([MEDIUM], ["single", "32 streams", "256 streams"], "with int4", quantize="int4")
    yield compared(["qwen3-30b-a3b-4-layers"], ["single", "64 streams"])
    draft = {"draft": "llama-3.2-1b-2-layers", "speculate": True, "options": AGREEING_DRAFTS}
    yield compared([MEDIUM], ["single", "4 streams"], "with a draft model", **draft)
    yield compared([SMALL], ["single", "64 streams"], "with adapters", adapters=sized(8, toy=2))
    yield compared([SMALL, MEDIUM], ["2 streams", "64 streams"], "as two engines")
    defaults = {"speculate": True, "options": PUBLISHED_FILTERS}
    yield engine_case([SMALL], ["offline", "single", "poisson"], "on the defaults", **defaults)
    yield Case(f"engine {SMALL} with its prefix on disk", "disk", partial(store_and_read_back, SMALL))


def large_model_cases():
    yield engine_case([LARGE], ["single", "64 streams", "offline", "long"])
    for quantize in ("int4", "int8"):
        yield engine_case([LARGE], ["single", "64 streams"], f"with {quantize}", quantize=quantize)
    yield engine_case([LARGE], ["single"], "with a draft model", draft=MEDIUM, speculate=True, options=AGREEING_DRAFTS)


def common_kernel_cases():
    small = shape_of(SMALL)
    yield projections_case(MEDIUM, "16 bits", row_counts=[1])
    yield projections_case(LARGE, "int4", row_counts=sized([1, 32, 64], toy=[1]))
    yield kernel_case("sampling", "", layers.sampling_trials(small["vocab_size"], sized([1, 256], toy=[1])))
    yield attention_case(MEDIUM)
    yield attention_case(LARGE)
    yield kernel_case("attention", "with an fp8 cache", attention_trials(heads_of(shape_of(LARGE))), float8_cache=True)
    yield from map(products_case, COMMON_FORMATS)
    yield from map(experts_case, COMMON_FORMATS)
    yield projections_case(LARGE, "int4", row_counts=sized(AROUND_CUBLAS_ROWS, toy=[2]))
    yield kernel_case("rowwise", "", layers.rowwise_trials(small, tokens=sized(8192, toy=4)))
    yield kernel_case("LoRA", "", layers.lora_trials(products.ROWS))
    yield kernel_case("encoder", "", encoder_trials(sized([(64, 100), (1, 8192)], toy=[(2, 20)])))
    yield kernel_case("vision tower", "", tower_trials(patches=sized(1024, toy=20)))


def rarer_kernel_cases():
    for name, heads in WIDE_HEADS.items():
        yield kernel_case("attention", f"with heads of {name}", attention_trials(heads))
    yield projections_case(SMALL, "16 bits", row_counts=[1])
    yield projections_case(LARGE, "16 bits", row_counts=[1])
    checked = [FORMATS[name] for name in ("16 bits", "int4", *COMMON_FORMATS)]
    yield from (products_case(name) for name, stored in FORMATS.items() if stored not in checked)


def transformers_case(model, workload):
    """A static cache suits requests of one size, and `offline` has many sizes."""
    if workload == "offline":
        mode, measure_speed = "generate_batch", reference.speed_with_continuous_batching
    else:
        mode, measure_speed = "a static cache and torch.compile", reference.speed_with_static_cache
    measure = partial(serve_in_transformers, model, workload, measure_speed)
    name = f"engine {model} {workload} in transformers with {mode}"
    return Case(name, "transformers", measure, LONG_TIME_LIMIT, is_baseline=True)


def sanitizer_cases(*groups):
    for group in groups:
        for tool in ("memcheck", "racecheck"):
            yield Case(f"sanitizer {tool} {group}", tool, partial(sanitize, tool, group), LONG_TIME_LIMIT)


def sweep_cases():
    def case(subject, name, targets):
        return Case(f"sweep {subject} {name}", f"sweep {subject}", partial(sweep, targets), LONG_TIME_LIMIT)

    steps = {"decode head": attention.DECODES, "decode with-prompts": attention.DRAFTS, "prefill": attention.PREFILLS}
    for model in (SMALL, LARGE, MEDIUM):
        heads = heads_of(shape_of(model))
        targets = [(key, [*attention_trials(heads, each).values()]) for key, each in steps.items()]
        yield case("attention", model, targets)
    for for_products, for_experts in [("int4", "16 bits"), ("int8", "fp8")]:
        for rows, expert_rows in zip(SWEPT_ROWS, SWEPT_EXPERT_ROWS, strict=True):
            builders = products.model_trials(shape_of(LARGE), FORMATS[for_products], [rows]).values()
            yield case("products", f"in {for_products}, {rows} rows", [("product", [each]) for each in builders])
            builder = partial(products.experts, products.QWEN3_30B_EXPERTS, FORMATS[for_experts], expert_rows)
            yield case("experts", f"in {for_experts}, {expert_rows} rows", [("experts", [builder])])
