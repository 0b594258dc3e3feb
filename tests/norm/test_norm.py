import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_cpuops as cpuops
from tests import oracles
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    ISAS,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    draw_layout,
)

each_centring = pytest.mark.parametrize("zero_centered", [False, True])
GATES = [None, "silu", "sigmoid"]


def norms(zero_centered, gate_activation):
    """Ours and the oracle, as functions of `x`, `weight` and perhaps `gate`."""
    options = {"zero_centered": zero_centered, "gate_activation": gate_activation or "silu"}
    return [
        lambda x, weight, gate=None, f=module.rms_norm: f(x, weight, eps=1e-3, gate=gate, **options)
        for module in (cpuops, oracles)
    ]


def inputs_of(shape, dtype, gated):
    gate = [(torch.randn(shape) * 4).to(dtype)] if gated else []
    return [torch.randn(shape).to(dtype), torch.randn(shape[-1]).to(dtype), *gate]


@pairwise(
    backend=BACKENDS,
    dtype=DTYPES,
    zero_centered=[False, True],
    gate_activation=GATES,
    shape=[(1,), (3, 7), (2, 3, 128), (5, 1031), (0, 8), (3, 0)],
)
def test_values(backend, dtype, zero_centered, gate_activation, shape):
    ours, oracle = norms(zero_centered, gate_activation)
    inputs = inputs_of(shape, dtype, gate_activation)
    assert ours(*inputs).dtype == dtype
    assert_near(ours(*inputs), oracle(*inputs), 1e-6)


def test_zero_tiny_and_nan_rows_keep_to_themselves(backend):
    x, weight = torch.randn(4, 40) * torch.tensor([[0], [1e-4], [1e15], [1]]), torch.randn(40)
    x[3, 7] = float("nan")
    result = cpuops.rms_norm(x, weight)
    assert result[3].isnan().all()
    for row in range(3):
        assert_near(result[row], oracles.rms_norm(x[row], weight))


def test_a_small_zero_centred_weight_is_not_rounded_away(backend):
    x, weight = torch.randn(3, 64), torch.full((64,), 1e-3, dtype=torch.bfloat16)
    result = cpuops.rms_norm(x, weight, zero_centered=True)
    assert_near(result, oracles.rms_norm(x, weight, zero_centered=True))


@given(data=st.data())
def test_any_shape_and_strides(isa, data):
    shape = (*data.draw(st.lists(st.integers(1, 3), max_size=3)), data.draw(st.integers(1, 90)))
    ours, inputs = norms(True, "silu")[0], inputs_of(shape, torch.float16, True)
    assert_same_bits(ours(*(draw_layout(data, x) for x in inputs)), ours(*inputs))


@pairwise(
    isa=ISAS,
    dtype=DTYPES,
    zero_centered=[False, True],
    gate_activation=GATES,
    shape=[(0, 5), (3, 7), (2, 50, 300)],
)
def test_gradients(isa, dtype, zero_centered, gate_activation, shape):
    inputs = inputs_of(shape, dtype, gate_activation)
    assert_gradients_near(*norms(zero_centered, gate_activation), *inputs)


@each_centring
def test_layer_starts_with_a_scale_of_one(backend, zero_centered):
    x, gate = torch.randn(2, 3, 20).unbind()
    expected = oracles.rms_norm(x, torch.ones(20), 0.1, False, gate, "sigmoid")
    assert_near(cpuops.RMSNorm(20, 0.1, zero_centered, "sigmoid")(x, gate), expected)


@pairwise(
    backend=BACKENDS, dtype=DTYPES, shape=[(128,), [128], torch.Size([4, 32])], eps=[1e-6, None]
)
def test_the_layer_takes_what_torchs_does(backend, dtype, shape, eps):
    ours, theirs = cpuops.RMSNorm(shape, eps), torch.nn.RMSNorm(shape, eps)
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    x = (1e-3 * torch.randn(3, *shape)).to(dtype)
    assert ours.normalized_shape == theirs.normalized_shape
    assert_near(ours(x), theirs(x.float()).detach())
    with pytest.raises(ValueError, match="weight must have shape"):
        ours(x.mT)


@pytest.mark.parametrize("zero_centered", [False, True])
def test_no_weight_and_a_reset_weight_scale_by_one(backend, zero_centered):
    x, layer = torch.randn(3, 40), cpuops.RMSNorm(40, zero_centered=zero_centered, device="meta")
    layer.to_empty(device="cpu").reset_parameters()
    expected = torch.nn.functional.rms_norm(x, (40,), None, 1e-6)
    assert_near(cpuops.rms_norm(x, None, zero_centered=zero_centered), expected)
    assert_near(layer(x), expected)


def test_swish_is_silu(backend):
    x, weight, gate = torch.randn(3, 40), torch.randn(40), torch.randn(3, 40)
    swish = cpuops.rms_norm(x, weight, gate=gate, gate_activation="swish")
    assert torch.equal(swish, cpuops.rms_norm(x, weight, gate=gate))
