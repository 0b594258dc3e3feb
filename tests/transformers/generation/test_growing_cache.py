"""The growing cache holds what transformers' own would."""

import copy
import random

import pytest
import torch
from transformers import DynamicCache, MistralConfig, Qwen3Config

from tests.support import assert_same_bits
from torch_cpuops.transformers import growing_cache
from torch_cpuops.transformers.generation.caches import give_back, lend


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


def assert_same_layers(ours, stock):
    assert_same_bits((ours.keys, ours.values), (stock.keys, stock.values))
    assert ours.get_seq_length() == stock.get_seq_length()
    assert ours.get_mask_sizes(3) == stock.get_mask_sizes(3)
    assert (ours.is_sliding, ours.get_max_length()) == (stock.is_sliding, stock.get_max_length())


@pytest.mark.parametrize("window", [None, 2, 40])
@pytest.mark.parametrize("records", [False, True])
def test_random_use_lending_and_giving_back(window, records):
    config, choose = MistralConfig(num_hidden_layers=1, sliding_window=window), random.Random(0)
    caches = ours, stock = DynamicCache(config=config), DynamicCache(config=config)
    lend(ours, originals := {})
    for step in range(150):
        count = choose.choice([1, 1, 1, 5, 50 if step > 9 else 2])
        new, rows = torch.randn(2, 3, 2, count, 4), torch.randint(3, (3,))
        if records and step == 7:
            for cache in caches:
                cache.activate_past_recording()
        assert_same_bits(ours.update(*new, 0), stock.update(*new, 0))
        if step % 3 == 0 and records and step > 7:
            removed = choose.randint(0, count)
            for cache in caches:
                cache.crop(-removed)
        if step % 5 == 0:
            for cache in caches:
                cache.reorder_cache(rows)
        if step % 31 == 0:
            give_back(ours, originals)
            assert type(ours.layers[0]) is type(stock.layers[0])
            assert_same_layers(ours.layers[0], stock.layers[0])
            lend(ours, originals)
        assert_same_layers(ours.layers[0], stock.layers[0])
    for clone in (copy.deepcopy, lambda cache: DynamicCache(iter(cache))):
        assert_same_layers(clone(ours).layers[0], clone(stock).layers[0])


def test_a_windowed_layer_holds_little_more_than_its_window():
    cache = growing_cache(MistralConfig(num_hidden_layers=1, sliding_window=128))
    for count in [500, *[1] * 100]:
        cache.update(*torch.randn(2, 1, 2, count, 4), 0)
    assert cache.layers[0].rooms[0].size(2) == 128 + 16
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
    cache.activate_past_recording()
    with pytest.raises(RuntimeError, match="no longer holds the window before position 500"):
        cache.crop(-100)
