import torch

from chairlift.kernels.interface import CacheBlock, Heads


def test_layers_with_any_kinds_of_block_share_a_group_without_overlapping(kernels):
    layers = [kernels.kv_block(Heads(2, 1, 16)), CacheBlock((3, 16), torch.float32), CacheBlock((64,), torch.uint8)]
    caches = kernels.caches(5, layers)
    for number, cache in enumerate(caches, start=1):
        assert not cache.any()
        cache.fill_(number)
    for number, (cache, layer) in enumerate(zip(caches, layers, strict=True), start=1):
        assert (cache.shape, cache.dtype, cache.nbytes) == ((5, *layer.shape), layer.dtype, 5 * layer.nbytes)
        assert (cache == number).all()
