"""Chooses the experts for each row (one token's activations), and sorts the rows by expert.

A pair is a row and one of the experts that the row goes through. A pair's place is its index once the pairs are sorted
by expert. A segment is up to `ROWS_IN_A_PASS` consecutive places of one expert, which share a pass over its weights.
`route` and `sort_pairs` are kernels, whose first four parameters `program.Grid` explains.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from chairlift.kernels.cpu.codegen.compiler import inlined
from chairlift.kernels.cpu.codegen.intrinsics import is_null
from chairlift.kernels.cpu.codegen.signature import Floats, Ints, OptionalFloats, Stride
from chairlift.kernels.cpu.matmul import ROWS_IN_A_PASS
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import ALL_ROWS, ROWS_IN_A_TASK, Recorder
from chairlift.kernels.interface import Experts, Rows

# Indices into the segments array. It starts with a count, and then each segment has `EXPERT`, `FIRST_PLACE` and `ROWS`.
SEGMENT_COUNT = 0
EXPERT = 0
FIRST_PLACE = 1
ROWS = 2
SEGMENT_INTS = 3


class SortedPairs(NamedTuple):
    weights: Tensor  # The routing weight of each pair.
    places: Tensor  # The place of each pair.
    segments: Tensor


@inlined
def segment_at(segments: Ints, index: int) -> Ints:
    return segments + (1 + SEGMENT_INTS * index)


def route(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    scores: Floats,
    scores_stride: Stride,
    count: int,  # The number of routed experts.
    top_k: int,
    shared: int,  # The number of shared experts.
    normalised: bool,
    scales: OptionalFloats,
    choices: Ints,
    weights: Floats,
) -> None:
    """Choose each pair's expert and weight, by softmax and top-k. `interface.Experts` describes the parameters."""
    exponentials = scratch
    for row in range(begin, end):
        row_scores = scores + row * scores_stride
        max_score = row_scores[0]
        for expert in range(count):
            max_score = max(max_score, row_scores[expert])
        total = 0.0
        for expert in range(count):
            exponentials[expert] = math.exp(row_scores[expert] - max_score)
            total += exponentials[expert]

        first_pair = row * (top_k + shared)
        chosen_total = 0.0
        for pair in range(first_pair, first_pair + top_k):
            best = 0
            for expert in range(count):
                if exponentials[expert] > exponentials[best]:
                    best = expert
            choices[pair] = best
            weights[pair] = exponentials[best]
            exponentials[best] = -1.0  # Below all others, so that this expert is not chosen again.
            chosen_total += weights[pair]
        for pair in range(first_pair, first_pair + top_k):
            weights[pair] /= chosen_total if normalised else total
            if not is_null(scales):
                weights[pair] *= scales[choices[pair]]
        for index in range(shared):
            choices[first_pair + top_k + index] = count + index
            weights[first_pair + top_k + index] = 1 / (1 + math.exp(-row_scores[count]))


def sort_pairs(
    begin: int,
    end: int,
    part: int,
    scratch: Floats,
    choices: Ints,
    experts_per_row: int,
    experts: int,
    counters: Ints,
    places: Ints,
    segments: Ints,
) -> None:
    """A counting sort, on one thread. `counters` holds each expert's number of pairs, and later its next place."""
    pair_count = end * experts_per_row
    for expert in range(experts):
        counters[expert] = 0
    for pair in range(pair_count):
        counters[choices[pair]] += 1

    place = 0
    segments[SEGMENT_COUNT] = 0
    for expert in range(experts):
        expert_pair_count = counters[expert]
        counters[expert] = place
        for start in range(0, expert_pair_count, ROWS_IN_A_PASS):
            segment = segment_at(segments, segments[SEGMENT_COUNT])
            segment[EXPERT] = expert
            segment[FIRST_PLACE] = place + start
            segment[ROWS] = min(ROWS_IN_A_PASS, expert_pair_count - start)
            segments[SEGMENT_COUNT] += 1
        place += expert_pair_count

    for pair in range(pair_count):
        places[pair] = counters[choices[pair]]
        counters[choices[pair]] += 1


def record_routing(recorder: Recorder, scores: Rows, experts: Experts) -> SortedPairs:
    experts_per_row = experts.top_k + experts.shared
    pairs = len(scores.data) * experts_per_row
    all_experts = experts.count + experts.shared
    choices = recorder.temporary("choices", 1, pairs, torch.int32)
    routing = SortedPairs(
        weights=recorder.temporary("weights", 1, pairs),
        places=recorder.temporary("places", 1, pairs, torch.int32),
        segments=recorder.temporary("segments", 1, 1 + SEGMENT_INTS * pairs, torch.int32),  # At most one per pair.
    )
    recorder.add(
        route,
        Grid(scores.live, ROWS_IN_A_TASK, scratch_floats=experts.count),
        scores=scores.data,
        count=experts.count,
        top_k=experts.top_k,
        shared=experts.shared,
        normalised=experts.normalised,
        scales=experts.scales,
        choices=choices,
        weights=routing.weights,
    )
    recorder.add(
        sort_pairs,
        Grid(scores.live, ALL_ROWS),
        choices=choices,
        experts_per_row=experts_per_row,
        experts=all_experts,
        counters=recorder.temporary("counters", 1, all_experts, torch.int32),
        places=routing.places,
        segments=routing.segments,
    )
    return routing
