"""Searches for faster tiles than a launch has now, by climbing to the best neighbour for a few rounds."""

import math
import statistics
from functools import partial

import msgspec

from chairlift.kernels.gpu.tile_table import load_table, table_path
from tests.gpu_check.card import current_chip, sized
from tests.gpu_check.cases import Figure
from tests.gpu_check.compiling import compile_launches, launches_collected
from tests.gpu_check.trials import build, check, launch_once

ROUNDS = sized(3, toy=1)
MAX_NEIGHBOURS = sized(None, toy=2)
MIN_SPEEDUP = 1.03  # A smaller gain could be noise.


class Climb:
    """The search for one entry of the table. It is judged on the geometric mean of its trials' times."""

    def __init__(self, card, key, builders, tiles):
        self._card = card
        self._key = key
        self._builders = builders
        self._present = self._best = tiles
        self._seconds = {}  # By the tiles that were tried. It is infinite for those that failed.
        self._faults = []  # Of the tiles that ran, but did not pass their checks.

    def launches(self):
        """The functions that launch the next round's kernels."""
        kernel_sets = map(self._kernels, self._candidates())
        return [partial(launch_once, builder, kernels) for kernels in kernel_sets for builder in self._builders]

    def advance(self):
        """Moves to the fastest candidate that is clearly faster and passes its checks. Returns whether one did."""
        candidates = self._candidates()
        self._seconds |= {tiles: self._time(tiles) for tiles in candidates}
        for tiles in sorted(candidates, key=self._seconds.get):
            if MIN_SPEEDUP * self._seconds[tiles] < self._seconds[self._best] and self._passes_checks(tiles):
                self._best = tiles
                return True
        return False

    def figure(self):
        seconds = self._seconds[self._best]
        unusable = sum(map(math.isinf, self._seconds.values()))
        return Figure(
            name=self._key,
            value=1e6 * seconds,
            unit="µs",
            peers={"the present tiles": self._seconds[self._present] / seconds},
            remark="; ".join(self._faults),
            details=f"{len(self._seconds)} tiles were tried, and {unusable} did not run. The best are {self._best}.",
            tiles={self._key: msgspec.to_builtins(self._best)} if self._best != self._present else {},
        )

    def _candidates(self):
        near = [self._best, *self._best.neighbours()[:MAX_NEIGHBOURS]]
        return [tiles for tiles in near if tiles not in self._seconds]

    def _kernels(self, tiles):
        return self._card.kernels(tile_table={**load_table(table_path(current_chip())), self._key: tiles})

    def _time(self, tiles):
        """Some candidates do not compile, and some do not fit the chip."""
        kernels = self._kernels(tiles)
        try:
            times = [build(builder, kernels).seconds(self._card) for builder in self._builders]
        except Exception:
            if tiles == self._present:
                raise
            self._card.raise_if_spoiled()
            return math.inf
        return statistics.geometric_mean(times)

    def _passes_checks(self, tiles):
        try:
            for builder in self._builders:
                check(build(builder, self._kernels(tiles)))
        except AssertionError as error:
            self._faults.append(f"{tiles} was passed over: {error}")
            return False
        return True


def sweep(targets, context):
    """A target is the start of some keys of the table, and the builders of trials that make those launches.

    All the climbs take each round together, which gives every core something to compile.
    """
    climbs = [climb for key_start, builders in targets for climb in climbs_for(context.card, key_start, builders)]
    for _ in range(ROUNDS):
        compile_launches(launch for climb in climbs for launch in climb.launches())
        still_climbing = []
        for climb in climbs:
            if climb.advance():
                still_climbing.append(climb)
            yield climb.figure()
        climbs = still_climbing


def climbs_for(card, key_start, builders):
    kernels = card.kernels()
    with launches_collected():
        for builder in builders:
            launch_once(builder, kernels)
    chosen = kernels.tiles.chosen
    return [Climb(card, key, builders, tiles) for key, tiles in chosen.items() if key.startswith(key_start)]
