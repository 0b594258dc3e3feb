import torch

import torch_cpuops as cpuops
from tests.samples.draw import sequences
from tests.samples.entry import Op
from torch_cpuops.delta_rule import delta_net_step


def _heads(draw):
    """Key heads, value heads and the size of a key."""
    key_heads = draw.size(1, 2, large=2, may_be_zero=False)
    group = draw.size(1, 2, large=2, may_be_zero=False)
    return key_heads, key_heads * group, draw.size(3, 16, large=48, may_be_zero=False)


def _rule(draw):
    batch, tokens, count, slots, options = sequences(draw)
    key_heads, heads, key_size = _heads(draw)
    value_size = draw.size(5, 33, large=64)
    state = (heads, key_size, value_size)
    channels = [key_size] if draw.switch("per_channel") else []
    return {
        "q": draw.floats(batch, tokens, key_heads, key_size),
        "k": draw.floats(batch, tokens, key_heads, key_size, low=-0.4, high=0.4),
        "v": draw.floats(batch, tokens, heads, value_size),
        "g": draw.floats(batch, tokens, heads, *channels, high=0),
        "beta": draw.floats(batch, tokens, heads, low=0),
        "initial_state": draw.maybe("state", draw.floats(count, *state, dtype=torch.float32)),
        "state": draw.floats(slots, *state, dtype=torch.float32),
        "scale": draw.maybe("scale", 0.5),
        "use_qk_l2norm_in_kernel": draw.switch("l2norm"),
        **options,
    }


def _net_step(draw):
    batch = draw.tokens(1, 2, 3)  # a step has one token, so the batch stands in for them
    features, taps = draw.size(5, 37, large=40), draw.option("taps", 4, 2, 1)
    key_heads, heads, key_size = _heads(draw)
    value_size = draw.size(5, 32, large=64, may_be_zero=False)
    channels = 2 * key_heads * key_size + heads * value_size
    return {
        "x": draw.floats(batch, 1, features),
        "qkv": draw.floats(batch, 1, channels),
        "z": draw.floats(batch, 1, heads * value_size),
        "conv_state": draw.floats(batch, channels, taps),
        "state": draw.floats(batch, heads, key_size, value_size, dtype=torch.float32),
        "conv_weight": draw.floats(channels, 1, taps),
        "a_weight": draw.floats(heads, features),
        "b_weight": draw.floats(heads, features),
        "A_log": draw.floats(heads),
        "dt_bias": draw.floats(heads),
        "norm_weight": draw.floats(value_size),
        "eps": 1e-3,
    }


_PREFILL = {"state": True, "l2norm": True}

OPS = [
    Op(
        "gated_delta_rule",
        _rule,
        cpuops.gated_delta_rule,
        {"delta": _PREFILL, "kda": _PREFILL | {"per_channel": True}},
    ),
    Op("gated_delta_rule_update", _rule, cpuops.gated_delta_rule_update, {"delta_update": {}}),
    Op("delta_net_step", _net_step, delta_net_step, {"net_step": {}}),
]
