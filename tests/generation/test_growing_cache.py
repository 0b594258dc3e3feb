"""The command line's cache holds what transformers' own would."""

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
