"""The fused decode step of a delta-net layer, against its parts' definitions in float64."""

import pytest

from tests import oracles
from tests.support import assert_near, assert_same_bits, delta_net_inputs, relaid
from torch_cpuops.delta_rule import delta_net_step


def check(inputs):
    out, conv_state, state = oracles.delta_net_step(*inputs, 1e-5)
    result = delta_net_step(*inputs, 1e-5)
    assert result.dtype == inputs[2].dtype
    assert_near(result, out)
    assert_same_bits(inputs[3].double(), conv_state)
    assert_near(inputs[4], state)


@pytest.mark.parametrize(
    ("heads", "sizes", "features", "taps"),
    [((2, 6), (128, 128), 256, 4), ((3, 3), (7, 19), 21, 2), ((1, 2), (48, 16), 5, 1)],
)
def test_values(backend, dtype, heads, sizes, features, taps):
    check(delta_net_inputs(3, heads, sizes, features, taps, dtype))


def test_any_strides(backend):
    check([relaid(x, step=2) for x in delta_net_inputs(2)])


@pytest.mark.parametrize("size", [-1e4, -100, 100, 1e4])
def test_saturated_gates(backend, size):
    inputs = delta_net_inputs(1)
    inputs[0].fill_(1 / inputs[0].numel())
    inputs[6].fill_(size)
    inputs[7][::2] = size
    check(inputs)


def test_a_nan_stays_in_its_sequence(backend):
    inputs = delta_net_inputs(2)
    inputs[0][0, 0, 3] = float("nan")
    expected = oracles.delta_net_step(*inputs, 1e-6)[0]
    result = delta_net_step(*inputs, 1e-6)
    assert result[0].isnan().all()
    assert_near(result[1], expected[1])


def test_a_step_is_one_token(backend):
    x, qkv, z, *rest = delta_net_inputs(1)
    with pytest.raises(ValueError, match=r"x must have shape \[B, 1, D\]"):
        delta_net_step(*(t.repeat(1, 2, 1) for t in (x, qkv, z)), *rest, 1e-6)
