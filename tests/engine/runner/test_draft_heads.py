"""A draft head's logits equal its reference's in every pass of a real run, and its drafts change no answer.

A head that reads the wrong position or hidden state would only guess badly, so answers alone could not show that.
"""

import functools
import random
import shutil
from typing import NamedTuple

import pytest
import torch

from chairlift.engine.errors import StartError
from chairlift.engine.messages import DraftPass, DraftWork, NewRequest, Step
from chairlift.engine.model.layers import attention
from chairlift.engine.protocol import Options
from chairlift.engine.runner import startup
from chairlift.engine.runner.speculation import on_host, speculator
from chairlift.engine.runner.speculation.guessing_model import GuessingModel, TimedPass
from chairlift.engine.runner.speculation.heads import feed, passes
from chairlift.engine.runner.speculation.heads.vocabulary import LEFT_OUT_LOGIT
from chairlift.engine.scheduling import draft_model as draft_scheduling
from chairlift.engine.weights.draft_heads import loader
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support import vision_families
from tests.support.adapters import save_adapter, with_adapter
from tests.support.checkpoints import (
    DELTA_NET,
    edit_json,
    edit_tensors,
    load_reference,
    save_checkpoint,
    save_tiny_model,
)
from tests.support.disk_engines import DiskEngine
from tests.support.draft_heads import (
    AssistantReference,
    Eagle3Reference,
    MtpReference,
    add_mtp_head,
    save_assistant,
    write_assistant_gguf,
    write_mtp_ggufs,
)
from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt
from tests.support.gguf_files import convert, write_gguf
from tests.support.late_device import LateDevice
from tests.support.meta_gpu import MetaGpu

SHARED = random_prompt(2 * BLOCK_SIZE)  # The prompts part at a block's edge, where the head's first input is cached.
PROMPTS = [[*SHARED, 1, 2, 3, 4, 5], [*SHARED, 6, 7, 8, 9, 10, 11], [12]]
STORED_PROMPT = random_prompt(9 * BLOCK_SIZE + 5)  # It is long enough to be written to the disk.
# With so little choice, a random head that shares the model's noise is often right.
OPTIONS = {"max_tokens": 40, "temperature": 3, "seed": 1, "logit_bias": dict.fromkeys(b"abc", 40.0)}
CRAMPED = {"kv_cache_tokens": 8 * BLOCK_SIZE, "max_num_batched_tokens": 48, "max_num_seqs": 4}
EXACT = {"dtype": "float32", "threads": 1}
TOLERANCE = 0.1  # The KV cache has 16 bits. A wrong position or state changes some logit by more than 0.3.

# A random head that reads its own states magnifies that rounding with each token. Deeper guesses are made in the same
# way, and the guesses that follow a long draft are compared.
MAX_COMPARED_DEPTH = 5


class HeadGuess(NamedTuple):
    tokens: list[int]  # All the tokens before the guess, drafts included.
    first: int  # The position of the model's latest token.
    logits: torch.Tensor


class Case(NamedTuple):
    model: object
    head: object  # None for the model's own head.
    reference: object


def mtp_case(folder, model_name):
    model = add_mtp_head(save_tiny_model(model_name, folder))
    return Case(model, None, MtpReference(load_reference(model)))


def assistant_case(folder, model_name, **fields):
    model = save_tiny_model(model_name, folder / "model")
    head = save_assistant(model, folder / "head", **fields)
    return Case(model, head, AssistantReference(load_reference(model), head))


def eagle3_case(folder, family, model_fields, tapped_layers, **options):
    model = save_checkpoint(folder / "model", family, **model_fields)
    head = folder / "head"
    return Case(model, head, Eagle3Reference(load_reference(model), head, tapped_layers, **options))


HYBRID = DELTA_NET | {"num_hidden_layers": 4, "layer_types": 2 * DELTA_NET["layer_types"]}
CASES = {
    "mtp": lambda folder: mtp_case(folder, "qwen3.5"),
    "mtp with experts": lambda folder: mtp_case(folder, "qwen3.5-moe"),
    "assistant": lambda folder: assistant_case(folder, "gemma4-large"),
    "assistant of a model that shares KV": lambda folder: assistant_case(
        folder, "gemma4-small", use_ordered_embeddings=True, num_centroids=10, centroid_intermediate_top_k=2
    ),
    "unified assistant": lambda folder: assistant_case(folder, "gemma4-unified"),
    "eagle3": lambda folder: eagle3_case(folder, "llama", {"num_hidden_layers": 8}, [2, 4, 5]),
    "eagle3 of speculators": lambda folder: eagle3_case(
        folder, "qwen3_5_text", HYBRID, [0, 2, 3], is_nested=True, norm_before_residual=True, width=48,
        target_hidden_size=64, eagle_aux_hidden_state_layer_ids=[0, 2, 3],
    ),
    "eagle3 with more norms": lambda folder: eagle3_case(
        folder, "qwen3", {"num_hidden_layers": 4}, [1, 2, 3], draft_vocab_size=300, norm_before_fc=True,
        norm_output=True, eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    ),
}  # fmt: skip


@pytest.fixture(scope="module")
def case_named(tmp_path_factory):
    return functools.cache(lambda name: CASES[name](tmp_path_factory.mktemp("head")))


@pytest.fixture
def guesses(monkeypatch):
    """Every guess of a head. The head is believed to be free and mostly right, so that it always drafts deeply."""
    seen = []
    first_positions = {}
    load, run = GuessingModel.load, GuessingModel.run

    def load_and_note(self, runs, is_tentative, **options):
        if not is_tentative:
            first_positions.clear()
        return load(self, runs, is_tentative, **options)

    def run_and_keep(self, host_work=None):
        output = run(self, host_work)
        batch = self.sampler.batch
        for sample in range(self.inputs.samples):
            row, position = int(batch.rows[sample]), int(batch.positions[sample])
            tokens = batch.token_table[row, : position + 1].tolist()
            logits = self.sampler.logits[sample].to("cpu", copy=True)
            first = first_positions.setdefault(row, position)
            if position - first < MAX_COMPARED_DEPTH:
                seen.append(HeadGuess(tokens, first, logits))
        return output

    monkeypatch.setattr(GuessingModel, "load", load_and_note)
    monkeypatch.setattr(GuessingModel, "run", run_and_keep)
    monkeypatch.setattr(TimedPass, "measured", lambda timed: DraftPass(timed.tokens, timed.rows, seconds=0.0))
    monkeypatch.setattr(on_host.HostGuesser, "_chance", lambda guesser, kind: 0.6)
    for name in ("MIN_GUESSES", "MAX_GUESSES"):
        monkeypatch.setattr(draft_scheduling, name, 1e9)
    return seen


@pytest.fixture
def start(monkeypatch):
    """Starts an engine. With `on_device`, the CPU's kernels draft as a GPU does, and give their results late."""

    def late_kernels(settings):
        kernels = CpuKernels(threads=1, exact=settings.dtype == "float32")
        kernels.device = LateDevice(polls=20)
        return kernels

    def start_engine(case, on_device=False, **settings):
        with monkeypatch.context() as patch:
            if on_device:
                patch.setattr(speculator, "drafts_on_device", lambda capacity: True)
                patch.setattr(startup, "make_cpu_kernels", late_kernels)
            return LocalEngine(case.model, draft_model=case.head, **EXACT | settings)

    return start_engine


def largest_error(reference, guesses):
    ours = torch.stack([guess.logits for guess in guesses])
    expected = torch.stack([reference.guess(guess.tokens, guess.first) for guess in guesses])
    errors = (ours - expected.clamp(min=LEFT_OUT_LOGIT)).abs().amax(1)
    return float(errors.max())


def depths(guesses):
    return {len(guess.tokens) - guess.first for guess in guesses}


def run_and_compare(engine, reference, guesses, prompts=PROMPTS, depths_seen=frozenset({1, 2, 3, 4}), **options):
    guesses.clear()
    answers = engine.generate(prompts, **OPTIONS | options)
    for prompt, answer in zip(prompts, answers, strict=True):
        reference.remember(prompt + answer.tokens)
    compared = random.Random(0).sample(guesses, min(len(guesses), 50))  # The reference is slow.
    assert largest_error(reference, compared) < TOLERANCE
    assert depths(compared) >= depths_seen
    return answers


QUICK = [("mtp", False), ("assistant", False), ("eagle3", True)]
EACH_CASE_AND_PLACE = [
    pytest.param(name, on_device, marks=() if (name, on_device) in QUICK else pytest.mark.slow)
    for name in CASES
    for on_device in (False, True)
    if name in ("mtp", "assistant", "eagle3") or not on_device
]


@pytest.mark.parametrize(("name", "on_device"), EACH_CASE_AND_PLACE)
def test_logits_are_the_references_at_every_depth_through_preemption_and_prefix_hits(
    case_named, start, guesses, name, on_device
):
    case = case_named(name)
    length = {"max_tokens": 3 * BLOCK_SIZE}
    expected = LocalEngine(case.model, speculate=False, **EXACT).generate(PROMPTS, **OPTIONS | length)
    engine = start(case, on_device, **CRAMPED)
    answers = run_and_compare(engine, case.reference, guesses, **length)
    assert answers == expected
    assert answers[1].cached_tokens == len(SHARED)
    assert "request_preempted" in engine.events
    if on_device:
        assert engine.runner.kernels.device.waits == 0


def shifted(function, by):
    return lambda rows, positions: function(rows, positions + by)


def changing_indices(change):
    """Returns a `_find_indices` that calls `change` with the indices that it has found."""
    find_indices = feed.HeadFeed._find_indices

    def find_and_change(self, batch, out):
        find_indices(self, batch, out)
        change(out)

    return find_and_change


def with_position_off_by_one(field):
    send_tokens = passes.HeadPasses._send_tokens

    def send_and_change(self, *arguments):
        sampling = send_tokens(self, *arguments)
        getattr(self._indices, field).sub_(1).clamp_(min=0)
        return sampling

    return send_and_change


OLDER_STATE = (passes, "ring_slots", shifted(feed.ring_slots, -1))
OWN_STATE = (feed.HeadFeed, "_find_indices", changing_indices(lambda out: out.from_step.copy_(torch.arange(48))))
NO_CACHED_STATE = (feed.HeadFeed, "_find_indices", changing_indices(lambda out: out.from_block.fill_(feed.NOWHERE)))
FIRST_KEY = (attention, "Heads", lambda heads=attention.Heads, **fields: heads(**fields | {"skips_first_key": False}))
NO_FAULT = "a draft has no fault"  # This control shows that the errors come from the faults.
FAULTS = {
    NO_FAULT: (passes, "ring_slots", feed.ring_slots),
    "a draft reads an older state": OLDER_STATE,
    "a draft's RoPE position is too low": (
        passes.HeadPasses,
        "_send_tokens",
        with_position_off_by_one("rope_positions"),
    ),
    "a draft misses its last key": (passes.HeadPasses, "_send_tokens", with_position_off_by_one("last_keys")),
    "a prompt's token reads its own state": OWN_STATE,
    "the state at a cached block's end is not read": NO_CACHED_STATE,
    "position 0 is attended to": FIRST_KEY,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (name, fault)
        for name in ("mtp", "eagle3", "assistant")
        for fault in FAULTS
        if name != "assistant" or "draft" in fault
    ],
)
def test_a_planted_off_by_one_is_noticed(case_named, start, guesses, monkeypatch, name, fault):
    case = case_named(name)
    monkeypatch.setattr(*FAULTS[fault])
    engine = start(case, max_num_batched_tokens=48, max_num_seqs=4)
    # The second prompt overwrites the row's latest states, so that later ones find their state only in a block.
    first, *sharing = (SHARED[:BLOCK_SIZE] + random_prompt(4, seed) for seed in range(5))
    for prompt in (first, random_prompt(feed.RING_LENGTH, seed=1), *sharing, [12]):
        (answer,) = engine.generate([prompt], **OPTIONS | {"max_tokens": 10})
        case.reference.remember(prompt + answer.tokens)
    error = largest_error(case.reference, guesses)
    assert error < TOLERANCE if fault == NO_FAULT else error > 3 * TOLERANCE


def test_a_head_goes_on_after_tokens_that_a_grammar_has_added_to_the_draft(case_named, start, guesses):
    case = case_named("mtp")
    options = {"grammar": 'start: (/[a-c]/ "-+"){12}', "prompts": PROMPTS[1:]}
    answers = run_and_compare(start(case), case.reference, guesses, depths_seen={1, 5}, **options)
    assert answers == LocalEngine(case.model, speculate=False, **EXACT).generate(**OPTIONS | options)


@pytest.mark.slow
def test_a_head_reads_the_hidden_states_of_the_requests_adapter(case_named, start, guesses, tmp_path):
    case = case_named("mtp")
    adapter = save_adapter(case.model, tmp_path)
    reference = MtpReference(load_reference(case.model))
    reference.model = with_adapter(reference.model, adapter)
    answers = run_and_compare(start(case, enable_lora=True), reference, guesses, adapter=adapter)
    plain = LocalEngine(case.model, speculate=False, enable_lora=True, **EXACT)
    assert answers == plain.generate(PROMPTS, adapter=adapter, **OPTIONS)


class ImageMtpReference(MtpReference):
    """As in vLLM and llama.cpp, the head reads the same embeddings and M-RoPE positions as the model."""

    def __init__(self, model, prompt, answer):
        super().__init__(model)
        tokens = prompt.tokens + answer.tokens
        self._prompt_length = len(prompt.tokens)
        hook = model.model.language_model.register_forward_pre_hook(self._keep_inputs, with_kwargs=True)
        self.remember(
            tokens, **prompt.inputs, mm_token_type_ids=(torch.tensor([tokens]) == vision_families.IMAGE).int()
        )
        hook.remove()

    def _keep_inputs(self, module, arguments, inputs):
        self._embeddings = inputs["inputs_embeds"][:, : self._prompt_length]
        self._positions = inputs["position_ids"][-3:, :, : self._prompt_length]

    def inputs_of(self, tokens):
        embeddings, positions = super().inputs_of(tokens[self._prompt_length :])
        positions = positions + self._positions.max() + 1
        return torch.cat([self._embeddings, embeddings], dim=1), torch.cat([self._positions, positions], dim=2)


@pytest.mark.slow
def test_a_head_reads_images_and_their_positions_as_the_model_does(start, guesses, tmp_path):
    load = vision_families.load_vision_reference
    model = add_mtp_head(vision_families.save_vision_model("qwen3.5", tmp_path), load)
    prompt = vision_families.three_images("qwen3.5")
    options = OPTIONS | {"max_tokens": 16}
    (answer,) = vision_families.ask(start(Case(model, None, None), max_num_batched_tokens=48), prompt, **options)
    assert largest_error(ImageMtpReference(load(model), prompt, answer), guesses) < TOLERANCE
    assert [answer] == vision_families.ask(LocalEngine(model, speculate=False, **EXACT), prompt, **options)


@pytest.mark.parametrize("name", ["mtp", pytest.param("eagle3", marks=pytest.mark.slow)])
def test_a_heads_cache_comes_back_from_the_disk(case_named, guesses, name):
    case = case_named(name)
    prompts = [STORED_PROMPT]
    engine = DiskEngine(case.model, draft_model=case.head, **EXACT)
    engine.generate(prompts, max_tokens=1)
    engine.restart()
    run_and_compare(engine, case.reference, guesses, prompts, depths_seen={1}, max_tokens=10)
    assert list(engine.disk_tokens.values()) == [9 * BLOCK_SIZE]


@pytest.mark.slow
def test_blocks_on_disk_are_found_only_with_the_head_that_wrote_them(case_named, tmp_path):
    def disk_tokens(case, **settings):
        engine = DiskEngine(case.model, draft_model=case.head, **EXACT | settings)
        engine.generate([STORED_PROMPT], max_tokens=1)
        engine.finish_writes()
        return sum(engine.disk_tokens.values())

    mtp, eagle3 = case_named("mtp"), case_named("eagle3")
    retrained = eagle3._replace(head=shutil.copytree(eagle3.head, tmp_path / "head"))
    edit_tensors(retrained.head, lambda tensors: tensors | {"fc.weight": -tensors["fc.weight"]})
    for expected in (0, 9 * BLOCK_SIZE):
        found = [disk_tokens(mtp), disk_tokens(mtp, speculate=False), disk_tokens(eagle3), disk_tokens(retrained)]
        assert found == [expected] * 4


@pytest.mark.parametrize("name", ["mtp", pytest.param("mtp with experts", marks=pytest.mark.slow)])
def test_an_mtp_head_is_read_from_the_models_gguf_file_or_from_its_own(case_named, start, guesses, tmp_path, name):
    case = case_named(name)
    write_mtp_ggufs(case.model, tmp_path)
    for model, head in [(tmp_path / "whole.gguf", None), (tmp_path / "bare.gguf", tmp_path / "mtp-bare.gguf")]:
        run_and_compare(start(Case(model, head, None)), case.reference, guesses, PROMPTS[:1], {1}, max_tokens=10)


@pytest.mark.slow
def test_an_assistant_is_read_from_a_gguf_file(case_named, start, guesses, tmp_path):
    case = case_named("assistant")
    model = write_gguf(tmp_path / "model.gguf", *convert(load_reference(case.model)))
    head = write_assistant_gguf(case.head, tmp_path / "mtp-model.gguf")
    run_and_compare(start(Case(model, head, None)), case.reference, guesses, PROMPTS[:1], {1}, max_tokens=10)


@pytest.mark.parametrize(("first_token", "scored"), [(0, 64), (64, 128), (200, 300)])
def test_a_head_scores_only_as_much_of_the_vocabulary_as_the_text_needs(
    case_named, start, guesses, monkeypatch, first_token, scored
):
    monkeypatch.setattr(loader, "PREFIX_SIZES", (64, 128))
    case = case_named("mtp")
    prompt = [first_token + token for token in random_prompt(20, vocabulary=50)]
    options = OPTIONS | {"max_tokens": 8, "logit_bias": dict.fromkeys(prompt[:3], 40.0)}
    (answer,) = start(case).generate([prompt], **options)
    case.reference.remember(prompt + answer.tokens)
    assert guesses
    for guess in guesses:
        expected = case.reference.guess(guess.tokens, guess.first)
        assert (guess.logits - expected)[:scored].abs().max() < TOLERANCE
        assert (guess.logits[scored:] == LEFT_OUT_LOGIT).all()


def test_a_model_is_served_without_its_own_head_if_that_is_damaged(case_named, guesses, tmp_path):
    model = shutil.copytree(case_named("mtp").model, tmp_path / "model")
    edit_tensors(model, lambda tensors: {name: each for name, each in tensors.items() if name != "mtp.norm.weight"})
    with pytest.warns(UserWarning, match="draft head is not used. The checkpoint lacks the tensor mtp.norm.weight"):
        engine = LocalEngine(model, **EXACT)
    assert len(engine.generate(PROMPTS[:1])[0].tokens) == 8
    assert not guesses


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("assistant", {"backbone_hidden_size": 32}, "it needs a hidden size of 32, and not 64"),
        ("assistant", {"text_config": None}, "config.json is not valid"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 4, 8]}, "and the model has 8 layers"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 4]}, r"fc.weight has shape \[64, 192\]"),
        ("eagle3", {"draft_vocab_size": 7}, "d2t does not map"),
        ("eagle3", {"num_hidden_layers": 2}, "number of EAGLE-3 layers, 2, is not supported"),
        ("eagle3", {"speculators_model_type": "dflash"}, "kind of draft head, dflash, is not supported"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_reason(case_named, start, tmp_path, name, fields, message):
    case = case_named(name)
    head = shutil.copytree(case.head, tmp_path / "head")
    edit_json(head / "config.json", **fields)
    with pytest.raises(StartError, match=message):
        start(case._replace(head=head))


@pytest.mark.parametrize("name", ["mtp", "assistant", "eagle3"])
def test_a_head_uses_the_gpu_rightly(case_named, monkeypatch, name):
    """`MetaGpu` fails the test if the host waits for the device, or if a graph's buffers move."""
    case = case_named(name)
    monkeypatch.setattr(TimedPass, "measured", lambda timed: DraftPass(timed.tokens, timed.rows, seconds=0.0))
    monkeypatch.setattr("chairlift.engine.runner.speculation.row_draft.RowDraft.add", lambda draft, guess: False)
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 64, "kv_cache_tokens": None}
    with MetaGpu(monkeypatch) as gpu:
        engine = LocalEngine(case.model, draft_model=case.head, device="cuda", dtype="bfloat16", **sizes)
        gpu.is_serving = True
        engine.generate([[1] * 5], max_tokens=12)
    assert engine.drafted


@pytest.mark.parametrize("name", [pytest.param(each, marks=SLOW_TRITON) for each in ("mtp", "assistant", "eagle3")])
def test_the_gpus_kernels_give_the_references_logits_after_a_rejection(case_named, guesses, name):
    """The steps are written out, since each pass takes the interpreter seconds. The second draft starts a block."""
    case = case_named(name)
    prompt = random_prompt(BLOCK_SIZE - 1)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": BLOCK_SIZE}
    engine = LocalEngine(case.model, draft_model=case.head, device=TRITON, dtype="float32", **sizes)
    groups = range(len(engine.runner.caches_by_group))
    blocks = [(0, group, index, index) for group in groups for index in (0, 1)]
    steps = [Step(1, [NewRequest(0, prompt, 0, Options(temperature=0))], blocks, decodes=[], chunks=[(0, len(prompt))])]
    work = DraftWork(chunks=[], rows={0: 0}, acceptance=1.0, min_gain=0.0)
    steps += [Step(number, [], [], [0], [], {0: 2}, min_acceptance=[0.0, 0.0], draft_work=work) for number in (2, 3)]
    for step in steps:
        engine.runner.launch(step)
    output = [token for result in engine.runner.collect(wait=True) for token in result.tokens[0]]
    case.reference.remember(prompt + output)
    assert [guess.first for guess in guesses] == [BLOCK_SIZE - 1] * 2 + [BLOCK_SIZE] * 2
    assert largest_error(case.reference, guesses) < TOLERANCE
