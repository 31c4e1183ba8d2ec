"""The scheduling of images, against an executor that checks every step and has a simulated clock."""

import itertools
import random
from collections import defaultdict, deque

import pytest

from chairlift.engine.encoded import Encoded, PackedRequest, PromptImage, Tile
from chairlift.engine.messages import Capacity, ImageLoaded, LoadImage, Step, StepResult, TowerCapacity
from chairlift.engine.protocol import Options
from chairlift.engine.scheduling.costs import Costs
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.scheduling.service import SchedulerService
from chairlift.engine.settings import Settings

BLOCK = 4
PLACEHOLDER = 9
STAGES = 3
SMALL_TOWER = {"patches_per_token": 4, "stage_weights": [10**7] * STAGES, "attention_width": 64}
COSTS = Costs(step=0.006, token=0.0003, tower_product=5e-12, tower_attention=1e-11)


def prompt_of(*parts):
    """A part is a list of tokens, or an image as its name and the (rows, columns) of each of its tiles."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        name, *grids = part
        tiles = []
        for rows, columns in grids:
            tiles.append(Tile(len(tokens), rows, columns, row_stride=columns + 1))
            tokens += ([PLACEHOLDER] * columns + [8]) * rows
        images.append(PromptImage(name.encode(), name.encode(), tiles))
    return tokens, images


def contents_of(tokens, images):
    """What the decoder must see at each position: a token, or an image token's own embedding."""
    contents = list(tokens)
    for image in images:
        for index, tile in enumerate(image.tiles):
            for row, column in itertools.product(range(tile.rows), range(tile.columns)):
                contents[tile.start + row * tile.row_stride + column] = (image.file, index, row * tile.columns + column)
    return contents


def next_token(contents):
    return random.Random(repr(contents)).randrange(8)


class Engine:
    """The scheduler's service, and an executor whose caches hold descriptions of what was computed into them."""

    encode = staticmethod(lambda message: [message])

    def __init__(self, pages=1000, blocks=4000, budget=512, whole_images=False, tower=SMALL_TOWER, **settings):
        self.tower = TowerCapacity(pages=pages, whole_images=whole_images, **tower)
        capacity = Capacity("none", blocks, BLOCK, 100_000, 8, budget, tower=self.tower)
        self.scheduler = Scheduler(capacity, Settings("-", **settings), lambda event, **fields: None)
        self.service = SchedulerService(self.scheduler, self, ["executor"], mark=lambda request: None)
        self.now = 0.0
        self.steps, self.loads = deque(), deque()
        self.slots, self.embeddings, self.kv, self.rows, self.tables = {}, {}, {}, {}, defaultdict(dict)
        self.tile, self.stage_ends = None, []
        self.outputs, self.failed = defaultdict(list), []
        self.decoded, self.encoded, self.gaps = [], [], []
        self.requests = itertools.count(1)

    def add(self, *parts, max_tokens=3, key=""):
        tokens, images = prompt_of(*parts)
        request = next(self.requests)
        encoded = Encoded(request, 0, tokens, Options(max_tokens=max_tokens), key=key, images=images)
        self.service.handle(PackedRequest.pack(encoded), self.now)
        return request

    def send(self, name, message):
        if isinstance(message, Step | LoadImage):
            (self.steps if isinstance(message, Step) else self.loads).append(message)

    def send_encoded(self, name, frame):
        (generated,) = frame
        self.failed += [failed.request for failed in generated.failed]
        for request, tokens in zip(generated.requests, generated.tokens, strict=True):
            self.outputs[request] += tokens

    def run_step(self):
        self.now += 1
        self.service.send_steps(self.now)
        if not self.steps:
            return False
        step = self.steps.popleft()
        decoder_work, tower_work = self.scheduler.in_flight[0].work.split()
        seconds = COSTS.seconds(decoder_work)
        tower_seconds = COSTS.seconds(tower_work) if step.tower_pieces else 0.0
        if step.decodes:
            self.gaps.append(seconds + tower_seconds)
        result = StepResult(step.number, self._execute(step), seconds, 0.0, 0.0, tower_seconds=tower_seconds)
        self.service.handle(result, self.now)
        return True

    def finish_load(self):
        """The executor gets messages in order, so it runs the steps that were sent before a load first."""
        if not self.loads:
            return False
        load = self.loads.popleft()
        for _ in range(len(self.steps)):
            self.run_step()
        self.slots[load.slot] = load.image
        self.decoded.append(load.image.file)
        self.service.handle(ImageLoaded(load.slot, succeeded=load.image.file != b"bad"), self.now)
        return True

    def finish(self):
        while self.finish_load() or self.run_step() or self.loads:
            pass
        assert not any(self.scheduler.occupancy[name] for name in ("waiting", "running"))

    def _execute(self, step):
        for row, _, index, block in step.blocks:
            self.tables[row][index] = block
        for new in step.new_requests:
            self.rows[new.row] = [list(new.tokens), new.computed, new.tiles]
        for piece in step.tower_pieces:
            self._run_piece(piece)
        return [self._advance(step, row, count) for row, count in [(row, 1) for row in step.decodes] + step.chunks]

    def _run_piece(self, piece):
        image = self.slots[piece.slot]
        tokens = image.tiles[piece.tile].tokens
        if (piece.stage, piece.first) == (0, 0):
            self.tile, self.stage_ends = (image.file, piece.tile), [0] * len(self.tower.stage_weights)
            self.encoded.append(self.tile)
        assert self.tile == (image.file, piece.tile)
        assert self.stage_ends[: piece.stage + 1] == [tokens] * piece.stage + [piece.first]
        self.stage_ends[piece.stage] += piece.count
        for token in range(piece.first, piece.first + piece.count) if piece.pages else ():
            self.embeddings[piece.pages[token // BLOCK], token % BLOCK] = (*self.tile, token)

    def _advance(self, step, row, count):
        tokens, start, tiles = self.rows[row]
        end = self.rows[row][1] = start + count
        assert not (self.tower.whole_images and any(tile.start < end < tile.end for tile in tiles))
        for position in range(start, end):
            content = tokens[position]
            for each in step.chunk_tiles:
                y, x = divmod(position - each.tile.start, each.tile.row_stride)
                if each.row == row and 0 <= y < each.tile.rows and x < each.tile.columns:
                    page, offset = divmod(y * each.tile.columns + x, BLOCK)
                    content = self.embeddings[each.pages[page], offset]
            self.kv[self.tables[row][position // BLOCK], position % BLOCK] = content
        if end < len(tokens):
            return []
        tokens.append(next_token([self.kv[self.tables[row][at // BLOCK], at % BLOCK] for at in range(end)]))
        return tokens[-1:]


def expected_output(parts, length):
    contents = contents_of(*prompt_of(*parts))
    for _ in range(length):
        contents.append(next_token(contents))
    return contents[-length:]


@pytest.mark.parametrize("seed", range(40))
def test_every_answer_is_right_despite_evictions_preemptions_aborts_and_slow_decoding(seed):
    dice = random.Random(seed)
    engine = Engine(
        pages=dice.choice([5, 9, 40]),
        blocks=dice.choice([45, 400]),
        budget=dice.choice([32, 64]),
        whole_images=seed % 2,
        prefix_cache=seed % 5 > 0,
        target_gap_ms=dice.choice([10, 1000]),
    )
    shapes = [[(1, 1)], [(3, 5)], [(2, 3), (4, 4)]]  # Several images have each shape, and so the same placeholders.
    images = [(f"image {index}", *shapes[index % 3]) for index in range(9)]
    expected = {}
    for _ in range(150):
        action = dice.random()
        if action < 0.15:
            parts = [[1] * dice.choice([0, 3]), *dice.choices(images, k=dice.randint(0, 3)), [dice.randrange(2)]]
            expected[engine.add(*parts, max_tokens=12)] = expected_output(parts, 12)
        elif action < 0.19 and expected:
            aborted = dice.choice(list(expected))
            if engine.scheduler.finish(aborted, "abort"):
                del expected[aborted]
        elif action < 0.4:
            engine.finish_load()
        else:
            engine.run_step()
    engine.finish()
    assert {request: engine.outputs[request] for request in expected} == expected


PHOTO = ("photo", (4, 4), (4, 4))


def test_an_image_in_a_cached_prefix_is_neither_decoded_nor_encoded_again():
    engine = Engine(pages=8)
    engine.add(PHOTO, [1] * 8)
    engine.finish()
    for index in range(4):  # These images take over all the slots and pages.
        engine.add((f"other {index}", (4, 4)), [1])
        engine.finish()
    engine.decoded, engine.encoded = [], []
    engine.add(PHOTO, [1] * 20)
    engine.finish()
    assert engine.decoded == engine.encoded == []


@pytest.mark.parametrize(("key", "prefix_cache", "tiles"), [("", True, 2), ("other", True, 4), ("", False, 4)])
def test_embeddings_are_reused_after_other_text_but_only_with_the_same_key(key, prefix_cache, tiles):
    engine = Engine(prefix_cache=prefix_cache)
    engine.add([1], PHOTO, [1])
    engine.add([2, 2], PHOTO, [1], key=key)
    engine.finish()
    assert len(engine.encoded) == tiles


def test_text_goes_on_while_an_image_is_decoded_and_a_failure_ends_only_the_images_requests():
    engine = Engine(policy="fcfs")
    bad = engine.add([1], ("bad", (2, 2)), [1])
    text = engine.add([1, 2, 3])
    while engine.run_step():
        pass
    assert len(engine.outputs[text]) == 3
    good = engine.add(PHOTO, [1])
    engine.finish()
    assert engine.failed == [bad]
    assert len(engine.outputs[good]) == 3


def test_a_stream_keeps_the_latency_target_beside_small_tiles_and_a_huge_one():
    engine = Engine(tower={"patches_per_token": 4, "stage_weights": [7 * 10**6] * 7, "attention_width": 768})
    engine.add([1], max_tokens=400)
    engine.run_step()
    image = engine.add(("tiled", *[(16, 16)] * 3), ("huge", (48, 48)), [1], max_tokens=1)
    while not engine.outputs[image]:
        assert engine.finish_load() or engine.run_step()
    assert max(engine.gaps) < 0.1
    assert sum(engine.gaps) / len(engine.gaps) > 0.075  # The steps are not needlessly short either.
