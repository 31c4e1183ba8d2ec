"""Stacks a layer's experts into one matrix for each projection."""

from typing import NamedTuple

from chairlift.engine.model.config import ExpertsSpec
from chairlift.engine.weights.readers.safetensors import Weights
from chairlift.kernels.formats import Weight, concatenate
from chairlift.kernels.interface import EXPERT_ALIGNMENT


class Expert(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


class Stacked(NamedTuple):
    router: list[Weight]
    experts: Expert
    shared: int  # How many of the experts at the end are always chosen.
    apart: tuple[Expert, Weight] | None  # A shared expert in another format than the others, and its score.


def stack_experts(weights: Weights, name: str, spec: ExpertsSpec, hidden: int) -> Stacked:
    """A shared expert is cut to the size of the others, and its score is the router's last output."""
    inner = spec.inner + -spec.inner % EXPERT_ALIGNMENT
    router = [weights.matrix(f"{name}.gate.weight", spec.count, hidden)]
    pieces = [(expert, 0) for expert in read_experts(weights, f"{name}.experts", spec, hidden)]
    apart = None
    if spec.shared_inner:
        shared = read_expert(weights, f"{name}.shared_expert", spec.shared_inner, hidden)
        score = weights.matrix(f"{name}.shared_expert_gate.weight", 1, hidden)
        if [each.format.dtype for each in shared] == [each.format.dtype for each in pieces[0][0]]:
            pieces += [(shared, start) for start in range(0, spec.shared_inner, inner)]
            router.append(score)
        else:
            apart = shared, score
    gates = concatenate([expert.gate.rows(start, inner) for expert, start in pieces])
    ups = concatenate([expert.up.rows(start, inner) for expert, start in pieces])
    padded_hidden = hidden + -hidden % EXPERT_ALIGNMENT
    downs = concatenate([expert.down.columns(start, inner).rows(0, padded_hidden) for expert, start in pieces])
    return Stacked(router, Expert(gates, ups, downs), len(pieces) - spec.count, apart)


def read_expert(weights: Weights, name: str, inner: int, hidden: int) -> Expert:
    gate, up = (weights.matrix(f"{name}.{part}_proj.weight", inner, hidden) for part in ("gate", "up"))
    return Expert(gate, up, weights.matrix(f"{name}.down_proj.weight", hidden, inner))


def read_experts(weights: Weights, name: str, spec: ExpertsSpec, hidden: int) -> list[Expert]:
    """They are stored one by one, or already stacked."""
    count, inner = spec.count, spec.inner
    if f"{name}.gate_up_proj" not in weights:
        return [read_expert(weights, f"{name}.{index}", inner, hidden) for index in range(count)]
    gate_up = weights.matrix(f"{name}.gate_up_proj", 2 * count * inner, hidden, parts=[inner] * (2 * count))
    down = weights.matrix(f"{name}.down_proj", count * hidden, inner)
    return [
        Expert(
            gate_up.rows(2 * i * inner, inner), gate_up.rows((2 * i + 1) * inner, inner), down.rows(i * hidden, hidden)
        )
        for i in range(count)
    ]
