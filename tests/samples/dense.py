"""The convolution, the norms, attention and the widened product."""

import torch_cpuops as cpuops
from tests.samples.draw import sequences
from tests.samples.entry import Op
from torch_cpuops.widened import widened_linear


def _conv(draw):
    batch, tokens, count, slots, options = sequences(draw)
    channels, taps = draw.size(1, 6, 37, large=300), draw.option("taps", 4, 1, 2, 5)
    x = draw.floats(batch, tokens, channels).mT
    return {
        "x": x if draw.option("channels_last", True, False) else x.contiguous(),
        "weight": draw.floats(channels, taps),
        "bias": draw.maybe("bias", draw.floats(channels)),
        "activation": draw.option("activation", None, "silu"),
        "initial_state": draw.maybe("state", draw.floats(count, channels, taps - 1)),
        "state": draw.floats(slots, channels, draw.option("history", taps, taps - 1)),
        **options,
    }


def _norm(draw):
    shape = [*draw.leading_axes(), draw.size(3, 32, 131, large=300)]
    return {
        "x": draw.floats(*shape),
        "weight": draw.floats(shape[-1]),
        "eps": 1e-3,
        "zero_centered": draw.switch("zero_centered"),
        "gate": draw.maybe("gate", draw.floats(*shape)),
        "gate_activation": draw.option("gate_activation", "silu", "sigmoid"),
    }


def _layer_norm(draw):
    *rows, width = shape = [*draw.leading_axes(), draw.size(3, 32, 131, large=300)]
    by_sequence = [*rows[:-1], 1][: len(rows)]

    def modulation(name):
        axes = draw.option(f"{name}_axes", by_sequence, rows, rows[1:], [])
        return draw.maybe(name, draw.floats(*axes, width))

    return {
        "x": draw.floats(*shape),
        "weight": draw.maybe("weight", draw.floats(width)),
        "bias": draw.maybe("bias", draw.floats(width)),
        "eps": 1e-3,
        "residual": draw.maybe("residual", draw.floats(*shape)),
        "scale": modulation("scale"),
        "shift": modulation("shift"),
    }


def _attention(draw):
    batch, key_heads = draw.size(1, 2, large=2), draw.size(1, 2, large=2, may_be_zero=False)
    heads, tokens = key_heads * draw.size(1, 3, large=2), draw.tokens(1, 2, 5, 19)
    positions = tokens + draw.size(1, 40, 270, large=20)
    keys, values = draw.size(3, 16, 70, large=32, may_be_zero=False), draw.size(5, 16, large=32)
    return {
        "q": draw.floats(batch, heads, tokens, keys),
        "k": draw.floats(batch, key_heads, positions, keys),
        "v": draw.floats(batch, key_heads, positions, values),
        "scale": draw.option("scale", None, 0.5),
        "starts": draw.maybe("starts", draw.integers(draw.below(min(positions, 2) + 1, batch))),
        "gate": draw.maybe("gate", draw.floats(batch, heads, tokens, values)),
    }


def _encoder_attention(draw):
    arguments = _attention(draw)
    (batch, _, tokens, _), positions = arguments["q"].shape, arguments["k"].size(2)
    rows = draw.option("mask_rows", tokens, 1)
    return arguments | {"mask": draw.maybe("mask", draw.below(3, batch, 1, rows, positions) > 0)}


def _widened(draw):
    outputs, inputs = draw.size(1, 17, 70, large=200), draw.size(3, 32, 131, large=300)
    return {
        "x": draw.floats(*draw.leading_axes(), inputs),
        "weight": draw.floats(outputs, inputs),
        "bias": draw.maybe("bias", draw.floats(outputs)),
    }


OPS = [
    Op(
        "causal_conv1d",
        _conv,
        cpuops.causal_conv1d,
        {"conv": {"bias": True, "activation": "silu", "state": True}},
    ),
    Op(
        "causal_conv1d_update",
        _conv,
        cpuops.causal_conv1d_update,
        {"conv_update": {}, "conv_update_contiguous": {"channels_last": False}},
    ),
    Op("rms_norm", _norm, cpuops.rms_norm, {"norm": {"gate": True}}),
    Op(
        "layer_norm",
        _layer_norm,
        cpuops.layer_norm,
        {"layer_norm": dict.fromkeys(("weight", "bias", "residual", "scale", "shift"), True)},
    ),
    Op(
        "decode_attention",
        _attention,
        cpuops.decode_attention,
        {"attention": {"gate": True, "starts": True}},
    ),
    Op("encoder_attention", _encoder_attention, cpuops.encoder_attention, {"encoder": {}}),
    Op("widened_linear", _widened, widened_linear, {"widened": {"bias": True}}, own_backward=True),
]
