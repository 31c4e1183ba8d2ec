import json

import pytest
import torch
from msgspec import structs

from chairlift.kernels.devices import Host
from chairlift.kernels.gpu import tile_table
from chairlift.kernels.gpu.kernel_set import GpuKernels
from chairlift.kernels.gpu.tile_table import DamagedTileTable, load_table, save_table, table_path
from chairlift.kernels.gpu.tiles import AttentionTiles, Chip
from chairlift.kernels.interface import Heads
from tests.support import oracle
from tests.support.steps import RandomExperts, rows_of, run

H100 = Chip(capability=90, multiprocessors=132)
HEADS = Heads(queries=32, kv=8, size=128)
TILES = {"queries": 64, "keys": 32, "warps": 4, "stages": 3}


def chooser_for(chip, dtype=torch.float16, **options):
    return GpuKernels(Host(), dtype, chip, **options).tiles


def test_a_saved_table_changes_only_its_own_launches_on_its_own_chip(monkeypatch, tmp_path):
    monkeypatch.setattr(tile_table, "TABLES_FOLDER", tmp_path / "tables")
    rules = chooser_for(H100)
    default = rules.prefill(HEADS)
    (key,) = rules.chosen
    measured = default.neighbours()[0]
    save_table({key: measured}, table_path(H100))

    assert chooser_for(H100).prefill(HEADS) == measured != default
    assert chooser_for(H100).prefill(Heads(queries=16, kv=8, size=128)) == default
    assert chooser_for(H100).decode(HEADS, has_prompts=True) == rules.decode(HEADS, has_prompts=True)
    assert chooser_for(H100, float8_cache=True).prefill(HEADS) == default
    assert chooser_for(H100, torch.bfloat16).prefill(HEADS) == default
    assert chooser_for(H100._replace(multiprocessors=114)).prefill(HEADS) == default
    assert chooser_for(H100, tile_table={}).prefill(HEADS) == default


def test_a_tile_from_a_table_still_holds_all_query_heads_of_a_token():
    heads = Heads(queries=48, kv=1, size=64)
    rules = chooser_for(H100)
    too_few = structs.replace(rules.decode(heads, has_prompts=False), queries=16)
    chooser = chooser_for(H100, tile_table=dict.fromkeys(rules.chosen, too_few))
    assert chooser.decode(heads, has_prompts=False).queries == 64


@pytest.mark.triton
def test_each_of_the_experts_two_products_takes_its_own_tiles_from_a_table(kernels_for, assert_near):
    rules = kernels_for()
    experts = RandomExperts(rules, routed=2, chosen=1, hidden=96, inner=32)
    x, out = (rows_of(rules, torch.randn(9, 96)) for _ in range(2))
    scores = rows_of(rules, torch.randn(9, 2), dtype=torch.float32)
    run(rules, rules.mix_experts, x, scores, experts.packed, out)
    (gate_up, default), (down, _) = rules.tiles.chosen.items()
    table = {gate_up: structs.replace(default, rows=32, splits=1), down: structs.replace(default, columns=64)}

    kernels = kernels_for(tile_table=table)
    out.data.zero_()
    run(kernels, kernels.mix_experts, x, scores, experts.packed, out)
    assert kernels.tiles.chosen == table
    assert_near(out.data, oracle.mixture_of_experts(x.data, scores.data, *experts.weights, **experts.routing).cpu())


def test_each_neighbour_is_one_step_away_in_one_field():
    tiles = AttentionTiles(**TILES)
    changes = [structs.asdict(each).items() - structs.asdict(tiles).items() for each in tiles.neighbours()]
    assert [change for (change,) in changes] == [
        *[("queries", 32), ("queries", 128), ("keys", 16), ("keys", 64)],
        *[("warps", 8), ("stages", 5), ("programs", 2), ("registers", 128)],
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"decode head=64": {"que', "truncated"),
        (b"", "truncated"),
        (b'{"\xff": 1}', "(?i:utf-8)"),
        ([], "Expected `object`"),
        ({"softmax": TILES}, "'softmax' does not begin with one of prefill"),
        ({"decode head=64": TILES | {"keys": 48}}, "`keys` is 48.*'decode head=64'"),
        ({"decode head=64": TILES | {"keys": "64"}}, "Expected `int`"),
        ({"decode head=64": {"queries": 64}}, "missing required field `keys`"),
        ({"product rows=16": TILES}, "unknown field `queries`"),
    ],
)
def test_a_damaged_table_is_refused_with_its_path_and_the_cause(tmp_path, content, cause):
    path = tmp_path / "table.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(DamagedTileTable, match=f"table.json is damaged: .*{cause}.*Delete it"):
        load_table(path)
