"""The CPU's attention in each of its formats, and the ways in which its plan splits and shares the work."""

import functools
import random

import pytest
import torch

from chairlift.engine.messages import NewRequest
from chairlift.engine.protocol import Options
from chairlift.kernels.cpu.attention import plan
from chairlift.kernels.cpu.attention.online_softmax import KEY_TILE
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.interface import Heads
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support import oracle
from tests.support.assembly import instructions_of
from tests.support.engines import LocalEngine, random_prompt
from tests.support.steps import AttentionLayer, step_of

FORMATS = {
    "this host's": {},
    "float32": {"exact": True},
    "8 bits": {"int8_cache": True},
    "AVX2's": {"instructions": instructions_of("znver3").portable()},
    "Arm's, 8 bits": {"instructions": instructions_of("neoverse-n1").portable(), "int8_cache": True},
}
EVERY_FORMAT = [
    name if name in ("this host's", "float32") else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS
]
BUCKET = 256


@functools.cache
def kernels_of(name):
    return CpuKernels(threads=64, **FORMATS[name])


def on_threads(name, threads):
    """Starting a team and loading the kernels is slow, so one team of 64 is told that it has fewer threads."""
    kernels = kernels_of(name)
    kernels.recorder.team.threads = threads
    kernels.limit_threads(lambda: threads)
    return kernels


def alone(kernels, heads, sequence):
    layer = AttentionLayer(kernels, heads, [len(sequence)], bucket=len(sequence))
    return layer.play([sequence], [([], [(0, len(sequence))])])[0]


def random_sequence(heads, length):
    return torch.randn(length, (heads.queries + 2 * heads.kv) * heads.size)


def tasks_and_blocks(step_plan, heads):
    """The number of a plan's tasks, and the number of blocks that they read."""
    tables = plan.AttentionTables.of(step_plan)
    tasks = int(tables.header[plan.TASK_COUNT])
    items = tables.items[: tasks * int(tables.header[plan.HEADS_PER_TASK]) // heads.kv]
    blocks = (items[:, plan.END_KEY] - 1) // BLOCK_SIZE + 1 - items[:, plan.FIRST_KEY] // BLOCK_SIZE
    return tasks, int(blocks.sum())


class Crowd:
    """Sequences in one layer, where a later one may start from the cached blocks of an earlier one."""

    def __init__(self, kernels, heads, sequences):
        self.layer = AttentionLayer(kernels, heads, [len(each) for each in sequences], BUCKET)
        self.sequences = sequences
        self.computed = [0] * len(sequences)
        self.outputs = [[] for _ in sequences]

    def share(self, row, parent, blocks):
        table = self.layer.batch.block_table[parent, :blocks].tolist()
        self.computed[row] = blocks * BLOCK_SIZE
        request = NewRequest(row, [0] * len(self.sequences[row]), self.computed[row], Options())
        self.layer.buffers.load(step_of([request], [(row, 0, index, block) for index, block in enumerate(table)]))

    def left(self, row):
        return len(self.sequences[row]) - self.computed[row]

    def step(self, decodes, chunks=()):
        entries = [*((row, 1) for row in decodes), *chunks]
        inputs = torch.cat([self.sequences[row][self.computed[row] :][:tokens] for row, tokens in entries])
        outputs = self.layer.step(decodes, chunks, inputs).split([tokens for _, tokens in entries])
        for (row, tokens), output in zip(entries, outputs, strict=True):
            self.outputs[row].append(output)
            self.computed[row] += tokens

    def compute_until(self, row, position):
        while self.computed[row] < position:
            self.step([], [(row, min(BUCKET, position - self.computed[row]))])

    def last_plan(self):
        layer = self.layer
        plans = []
        layer.kernels.record(lambda: plans.append(layer.kernels.plan_attention(layer.heads, layer.batch)))()
        return tasks_and_blocks(plans[0], layer.heads)


def random_tree(dice, heads):
    """Sequences, and for each but the first its parent and the number of blocks that it shares with that parent."""
    sequences = [random_sequence(heads, dice.randint(KEY_TILE, 4 * KEY_TILE))]
    forks = {}
    for row in range(1, dice.randint(2, 8)):
        parent = dice.randrange(row)
        whole_blocks = len(sequences[parent]) // BLOCK_SIZE
        blocks = dice.choice([whole_blocks, whole_blocks, dice.randint(0, whole_blocks)])
        own = random_sequence(heads, dice.choice([3, 20, dice.randint(1, KEY_TILE + 50)]))
        sequences.append(torch.cat([sequences[parent][: blocks * BLOCK_SIZE], own]))
        forks[row] = parent, blocks
    return sequences, forks


def play_at_random(dice, crowd, forks):
    """A sequence joins once its parent has computed the shared blocks. Steps mix decodes and chunks of any size."""
    started = [0]
    while forks or any(map(crowd.left, started)):
        for row, (parent, blocks) in list(forks.items()):
            if parent in started and crowd.computed[parent] >= blocks * BLOCK_SIZE:
                crowd.share(row, *forks.pop(row))
                started.append(row)
        decodes = []
        chunks = []
        for row in filter(crowd.left, dice.sample(started, len(started))):
            room = BUCKET - len(started) - sum(tokens for _, tokens in chunks)
            tokens = min(crowd.left(row), room, dice.choice([1, 1, 4, dice.randint(1, BUCKET)]))
            if tokens > 1:
                chunks.append((row, tokens))
            else:
                decodes.append(row)
        crowd.step(decodes, chunks)


def check_a_random_crowd(name, seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads = dice.choice([1, 2, 3])
    queries = kv_heads * dice.choice([1, 2, 7, 16])
    heads = Heads(
        queries,
        kv_heads,
        size=dice.choice([16, 64, 72, 128, 256] if queries < 8 else [16, 64]),
        window=dice.choice([None, None, dice.randint(1, 3 * KEY_TILE), 2 * KEY_TILE]),
        sinks=dice.choice([None, torch.randn(queries)]),
    )
    sequences, forks = random_tree(dice, heads)
    crowd = Crowd(on_threads(name, dice.choice([1, 2, 64, dice.randint(3, 63)])), heads, sequences)
    play_at_random(dice, crowd, forks)
    for sequence, outputs in zip(sequences, crowd.outputs, strict=True):
        actual = torch.cat(outputs)
        assert torch.equal(actual, alone(on_threads(name, 1), heads, sequence)[-len(actual) :]), f"seed {seed}"


def test_a_request_has_the_same_bits_in_a_random_tree_of_shared_prefixes_as_alone():
    for seed in range(6):
        check_a_random_crowd("this host's", seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_the_same_bits_in_many_random_trees(name):
    first_seed = 100 * (1 + list(FORMATS).index(name))
    for seed in range(first_seed, first_seed + 8):
        check_a_random_crowd(name, seed)


@pytest.mark.parametrize("name", EVERY_FORMAT)
@pytest.mark.parametrize(
    "heads",
    [Heads(2, 2, 64), Heads(3, 1, 72, sinks=torch.tensor([-3, 0.4, 6])), Heads(4, 2, 256, 300), Heads(2, 1, 512)],
    ids=lambda heads: f"size {heads.size}",
)
def test_every_format_matches_torch(name, heads):
    torch.manual_seed(0)
    layer = AttentionLayer(on_threads(name, 2), heads, [600], bucket=599)
    (sequence,) = layer.random_inputs()
    (actual,) = layer.play([sequence], [([], [(0, 599)]), ([0], [])])
    expected = oracle.attention(sequence, heads, layer.rotation)
    relative_errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert relative_errors.max() < (0.02 if "8 bits" in name else 0.001)


@pytest.mark.parametrize("name", EVERY_FORMAT)
@pytest.mark.parametrize("element", [0, -1e-6, 3, 6e4])
def test_equal_queries_keys_and_values_do_not_overflow_the_sums(name, element):
    """Parallel vectors give the largest scores, and equal weights on equal values give the largest sums."""
    heads = Heads(1, 1, 512, scale=1 / max(1, element**2))
    layer = AttentionLayer(on_threads(name, 2), heads, [300], bucket=300)
    layer.rotation.table.copy_(layer.rotation.table[0].clone())  # No position is rotated.
    (actual,) = layer.play([torch.full((300, 3 * 512), float(element))], [([], [(0, 300)])])
    torch.testing.assert_close(actual, torch.full_like(actual, element), rtol=0.002, atol=3e-8)


@pytest.mark.parametrize("name", EVERY_FORMAT)
@pytest.mark.parametrize("column", [5, 64 + 5, 128 + 5], ids=["query", "key", "value"])
def test_nan_reaches_the_output_of_its_own_sequence_and_not_of_one_that_shares_its_prefix(name, column):
    heads = Heads(1, 1, 64)
    healthy = random_sequence(heads, KEY_TILE + 1)
    poisoned = healthy.clone()
    poisoned[-1, column] = torch.nan
    crowd = Crowd(on_threads(name, 2), heads, [healthy, poisoned])
    crowd.compute_until(0, KEY_TILE)
    crowd.share(1, parent=0, blocks=KEY_TILE // BLOCK_SIZE)
    crowd.step([0, 1])
    assert crowd.outputs[0][-1].isfinite().all()
    assert crowd.outputs[1][-1].isnan().any()


def eight_streams_after_one_prompt(threads, window=None):
    """The crowd, after one decode of each stream. The prompt has 32 blocks."""
    heads = Heads(4, 2, 16, window)
    prompt = random_sequence(heads, 4 * KEY_TILE)
    sequences = [torch.cat([prompt, random_sequence(heads, 1)]) for _ in range(8)]
    crowd = Crowd(on_threads("this host's", threads), heads, sequences)
    crowd.compute_until(0, len(prompt))
    for row in range(1, 8):
        crowd.share(row, parent=0, blocks=32)
    crowd.step(range(8))
    return crowd


@pytest.mark.parametrize(("threads", "window", "shared_blocks"), [(1, None, 32), (64, None, 32), (2, 600, 19)])
def test_a_shared_prefix_is_read_once(threads, window, shared_blocks):
    _, blocks_read = eight_streams_after_one_prompt(threads, window).last_plan()
    assert blocks_read == shared_blocks + 8


def test_the_choices_of_a_request_read_their_prompt_once_and_have_the_bits_of_one_choice_alone(tiny, monkeypatch):
    plans = []
    plan_attention = CpuKernels.plan_attention

    def keep_plan(kernels, heads, batch):
        plans.append((plan_attention(kernels, heads, batch), heads))
        return plans[-1][0]

    monkeypatch.setattr(CpuKernels, "plan_attention", keep_plan)
    prompt = random_prompt(KEY_TILE + 5)
    engine = LocalEngine(tiny, speculate=False)
    first_choice = engine.add(prompt, n=4, max_tokens=12)
    choices = [engine.answers[first_choice + index] for index in range(4)]
    while not all(choice.tokens for choice in choices):
        assert engine.step()
    assert tasks_and_blocks(*plans[-1])[1] == KEY_TILE // BLOCK_SIZE + 4
    engine.finish()
    assert choices == 4 * LocalEngine(tiny, threads=1).generate([prompt], max_tokens=12)


def test_spans_whose_partial_results_do_not_fit_the_buffer_are_computed_whole(monkeypatch):
    monkeypatch.setattr(plan, "partial_buffer_floats", lambda threads: 3 * 5 * plan.partial_floats(Heads(4, 2, 16)))
    crowd = eight_streams_after_one_prompt(threads=2)
    assert crowd.last_plan()[1] == (32 + 3) + 5 * 33  # Three streams share the prompt, and five read it themselves.
    for sequence, outputs in zip(crowd.sequences, crowd.outputs, strict=True):
        assert torch.equal(outputs[-1], alone(crowd.layer.kernels, crowd.layer.heads, sequence)[-1:])


def test_one_decode_with_one_kv_head_has_a_task_for_each_tile():
    heads = Heads(1, 1, 16)
    crowd = Crowd(on_threads("this host's", 32), heads, [random_sequence(heads, 8 * KEY_TILE)])
    crowd.compute_until(0, 8 * KEY_TILE - 1)
    crowd.step([0])
    assert crowd.last_plan() == (8, 64)
