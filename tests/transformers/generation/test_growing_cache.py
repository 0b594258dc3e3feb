"""The growing cache holds what transformers' own would."""

import copy

import torch
from transformers import DynamicCache, Qwen3Config

from tests.support import assert_same_bits
from torch_cpuops.transformers import growing_cache


def test_a_long_answer_is_kept_whole_and_seldom_copied():
    config = Qwen3Config(num_hidden_layers=2)
    ours, stock, held = growing_cache(config), DynamicCache(config=config), []
    for count in [1024, 300, *[1] * 300]:
        new = torch.randn(1, 2, count, 4), torch.randn(1, 2, count, 5)
        held.append(ours.update(*new, 1))
        assert_same_bits(held[-1], stock.update(*new, 1))
        assert ours.get_seq_length(1) == stock.get_seq_length(1)
    assert len({keys.data_ptr() for keys, _ in held}) == 3


def test_it_can_be_cut_by_hand_reordered_and_copied():
    config = Qwen3Config(num_hidden_layers=1)
    caches, new = (growing_cache(config), DynamicCache(config=config)), torch.randn(2, 2, 2, 9, 4)
    for cache in caches:
        cache.update(*new, 0)
        (layer,) = cache.layers
        layer.keys = layer.keys[:, :, :-2]
        layer.values = layer.values[:, :, :-2]
        cache.crop(-1)
        cache.update(*new, 0)
        cache.reorder_cache(torch.tensor([1, 1]))
        cache.crop(-3)
    ours, stock = (copy.deepcopy(cache) for cache in caches)
    assert ours.layers[0].keys.untyped_storage().nbytes() == 2 * 2 * 12 * 4 * 4
    assert_same_bits(ours.update(*new, 0), stock.update(*new, 0))
