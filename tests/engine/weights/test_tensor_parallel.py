"""Which part of a stored tensor each rank gets. `tests/actors/runtime/test_process_group.py` runs real ranks."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from chairlift import StartError
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.engine.weights.readers import open_reader
from chairlift.engine.weights.tensor_parallel import ShardedWeights

HIDDEN_SIZE = 64
HEAD_SIZE = 16  # The tiny model has four query heads, and two KV heads.


def weights_of_rank(folder, rank, size):
    return ShardedWeights(open_reader(read_checkpoint(folder)), lambda _: None, SimpleNamespace(rank=rank, size=size))


def stored(folder, projection):
    return load_file(folder / "model.safetensors")[f"model.layers.0.self_attn.{projection}.weight"]


def test_with_more_ranks_than_kv_heads_each_rank_gets_the_kv_head_of_its_queries(tiny):
    kv_heads = stored(tiny, "k_proj").chunk(2)
    for rank, kv_head in enumerate([0, 0, 1, 1]):
        shard = weights_of_rank(tiny, rank, 4).matrix("layers.0.attention.k_proj.weight", HEAD_SIZE, HIDDEN_SIZE)
        assert torch.equal(shard.dequantize(), kv_heads[kv_head])


def test_a_matrix_that_is_asked_for_with_fewer_inputs_is_cut_by_columns(tiny):
    shard = weights_of_rank(tiny, 3, 4).matrix("layers.0.attention.o_proj.weight", HIDDEN_SIZE, HEAD_SIZE)
    assert torch.equal(shard.dequantize(), stored(tiny, "o_proj")[:, 48:])


def test_each_part_of_a_fused_matrix_is_sharded_by_itself(tiny):
    shard = weights_of_rank(tiny, 1, 2).matrix("layers.0.attention.q_proj.weight", 32, HIDDEN_SIZE, parts=[8, 24])
    assert torch.equal(shard.dequantize(), stored(tiny, "q_proj")[[*range(8, 16), *range(40, 64)]])


def test_a_matrix_with_more_shards_than_there_are_ranks_is_refused(tiny):
    with pytest.raises(StartError, match=r"self_attn\.q_proj\.weight has shape \[64, 64\]"):
        weights_of_rank(tiny, 0, 2).matrix("layers.0.attention.q_proj.weight", HEAD_SIZE, HIDDEN_SIZE)
