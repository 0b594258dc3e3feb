from functools import partial

import torch_cpuops as cpuops
from tests.samples.entry import Op


def _gated(draw, gated=True):
    shape, dtype = [*draw.leading_axes(), draw.size(1, 7, 32, 131, large=300)], draw.dtype()
    up = draw.maybe("up", draw.floats(*shape, dtype=dtype))
    width = shape[-1] * (2 if gated and up is None else 1)
    return {
        "x": draw.floats(*shape[:-1], width, dtype=dtype, low=-6, high=6),
        "up": up,
        "out": draw.floats(*shape, dtype=dtype),
        "swapped": draw.switch("swapped"),
        "beta": draw.uniform(1, 5),
        "linear_beta": draw.option("linear_beta", 25.0, None),
        "approximate": draw.option("approximate", "none", "tanh", "quick"),
    }


_plain = partial(_gated, gated=False)

OPS = [
    Op("silu_and_mul", _gated, cpuops.silu_and_mul, {"silu": {}}),
    Op("situ_glu", _gated, cpuops.situ_glu, {"situ": {"up": True, "linear_beta": None}}),
    Op(
        "gelu_and_mul",
        _gated,
        cpuops.gelu_and_mul,
        {"geglu": {"approximate": "tanh", "swapped": True}},
        layer=lambda up, **options: cpuops.GeluAndMul(**options),
    ),
    Op("gelu", _plain, cpuops.gelu, {"gelu": {}}),
    Op("silu_and_mul_out", _gated, cpuops.silu_and_mul, {"silu_out": {}}),
    Op("situ_glu_out", _gated, cpuops.situ_glu, {"situ_out": {}}),
    Op("gelu_and_mul_out", _gated, cpuops.gelu_and_mul, {"geglu_out": {}}),
    Op("gelu_out", _plain, cpuops.gelu, {"gelu_out": {}}),
]
