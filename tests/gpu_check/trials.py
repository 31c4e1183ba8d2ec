"""A trial is one operation on prepared inputs. This checks its output, repeats it to find races, and times it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from tests.gpu_check.card import DTYPE, Card, sized
from tests.gpu_check.cases import Figure
from tests.gpu_check.compiling import compile_launches

REPEATS = sized(200, toy=2)
ROUNDINGS = 4  # The error that a result may have, in units of its format's precision.


def assert_rows_near(actual, expected):
    """A row's error is relative to its length: a long context's outputs are small, and so are its faults."""
    expected = expected.double()
    errors = (actual.to(expected) - expected).norm(dim=-1) / expected.norm(dim=-1)
    worst = float(errors.nan_to_num(torch.inf).max())
    if worst > ROUNDINGS * torch.finfo(DTYPE).eps:
        raise AssertionError(f"a row differs from torch's by {worst:.1%}")


class Trial(NamedTuple):
    """A "builder" is a function that makes a trial from a kernel set."""

    call: Callable[[], None]
    output: Tensor
    expected: Callable[[], Any]  # It is called before the operation, which may overwrite its inputs.
    moved_bytes: float
    flops: float = 0
    state: Sequence[Tensor] = ()  # What the operation overwrites besides its output.
    compare: Callable[[Tensor, Any], None] = assert_rows_near
    baselines: Mapping[str, Callable[[Card], float]] = {}  # Each makes its own inputs, and returns its seconds.
    cold_calls: Callable[[], list[Callable[[], None]]] | None = None  # The same work, on more data than L2 holds.

    def seconds(self, card):
        return card.seconds(self.cold_calls() if self.cold_calls else [self.call])


def build(builder, kernels):
    torch.manual_seed(0)
    return builder(kernels)


def launch_once(builder, kernels):
    build(builder, kernels).call()


def check(trial, repeats=REPEATS):
    """The output must be near torch's, and every repeat from the same inputs must give the same bits."""
    expected = trial.expected()
    written = [tensor.view(torch.uint8) for tensor in (trial.output, *trial.state)]
    before = [tensor.clone() for tensor in written]
    trial.call()
    trial.compare(trial.output, expected)

    first = [tensor.clone() for tensor in written]
    changes = []  # They stay on the device, so that the launches follow each other as closely as the host allows.
    for _ in range(repeats):
        for tensor, contents in zip(written, before, strict=True):
            tensor.copy_(contents)
        trial.call()
        changes.append(torch.stack([(now != then).any() for now, then in zip(written, first, strict=True)]).any())
    if changed := int(sum(changes)):
        raise AssertionError(f"a race: {changed} of {repeats} repeats gave other bits than the first call")


def run_trials(builders, context, float8_cache=False):
    """The baselines come last, so that even one that ends the process costs none of our figures."""
    card = context.card
    kernels = card.kernels(float8_cache)
    compile_launches(partial(launch_once, builder, kernels) for builder in builders.values())
    measured = []
    for name, builder in builders.items():
        try:
            figure, baselines = measure(card, name, build(builder, kernels))
        except Exception as error:
            yield Figure.of_failure(name, error)
            card.raise_if_spoiled()
        else:
            yield figure
            measured.append((figure, baselines))
    for figure, baselines in measured:
        yield from beside_baselines(card, figure, baselines)


def measure(card, name, trial):
    """Returns its figure and its baselines, so that the trial's memory can be freed."""
    check(trial)
    seconds = trial.seconds(card)
    roofline_seconds = max(trial.moved_bytes / card.bytes_per_s, trial.flops / card.flops)
    return Figure(name, 1e6 * seconds, "µs", limit_share=roofline_seconds / seconds), trial.baselines


def beside_baselines(card, figure, baselines):
    for peer, baseline in baselines.items():
        try:
            times = 1e6 * baseline(card) / figure.value
        except Exception as error:
            yield Figure.of_failure(f"{figure.name} in {peer}", error).excused()
        else:
            figure = structs.replace(figure, peers=figure.peers | {peer: times})
            yield figure


def measure_limits(context):
    yield Figure("copy", context.card.bytes_per_s / 1e12, "TB/s")
    yield Figure("matrix product", context.card.flops / 1e12, "TFLOP/s")
