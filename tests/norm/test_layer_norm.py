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

EVERY_INPUT = "x weight bias residual scale shift"
FORMS = ["x", "x weight bias", "x bias residual", "x scale shift", "x weight shift", EVERY_INPUT]
MODULATIONS = {
    "by sequence": lambda rows: [*rows[:-1], 1][: len(rows)],
    "by batch": lambda rows: [size if axis == 0 else 1 for axis, size in enumerate(rows)],
    "by token": lambda rows: rows[-1:],
    "by row": lambda rows: rows,
    "one": lambda _: [],
}


def call_of(form, shape, dtype, scale="by sequence", shift="by row"):
    """Ours and the oracle, as functions of the tensors that `form` names, and then those."""
    *rows, width = shape
    axes = {"x": rows, "residual": rows, "weight": [], "bias": []}
    axes |= {"scale": MODULATIONS[scale](rows), "shift": MODULATIONS[shift](rows)}
    names = form.split()
    functions = [
        lambda *tensors, f=module.layer_norm: f(**dict(zip(names, tensors, strict=True)), eps=1e-3)
        for module in (cpuops, oracles)
    ]
    dtypes = [dtype, *DTYPES.values(), *DTYPES.values()]
    pairs = zip(names, dtypes, strict=False)
    return *functions, *(torch.randn(*axes[name], width).to(kind) for name, kind in pairs)


@pairwise(
    backend=BACKENDS,
    dtype=DTYPES,
    form=FORMS,
    shape=[(1,), (3, 7), (2, 3, 128), (2, 3, 1, 1031), (0, 8), (3, 0)],
    scale=list(MODULATIONS),
)
def test_values(backend, dtype, form, shape, scale):
    ours, oracle, *inputs = call_of(form, shape, dtype, scale)
    assert ours(*inputs).dtype == dtype
    assert_near(ours(*inputs), oracle(*inputs), 1e-6)


@pytest.mark.parametrize("width", [384, 1001])
def test_a_large_mean_costs_no_accuracy(isa, width):
    x = torch.randn(4, width) + torch.tensor([[0], [1e2], [-1e4], [1e6]])
    assert_near(cpuops.layer_norm(x), oracles.layer_norm(x), 1e-6)


def test_constant_and_nan_rows_keep_to_themselves(isa):
    x, bias = torch.randn(4, 40), torch.randn(40)
    x[0], x[1, 7], x[2, 39] = 1234.567, float("nan"), float("inf")
    result = cpuops.layer_norm(x, None, bias, eps=1e-12)
    assert_same_bits(result[0], bias)
    assert result[1:3].isnan().all()
    assert_same_bits(result[3], cpuops.layer_norm(x[3], None, bias, eps=1e-12))


@given(data=st.data())
def test_any_shape_and_strides(isa, data):
    rows = data.draw(st.lists(st.integers(1, 3), max_size=4))
    width = data.draw(st.sampled_from([16, 80]) | st.integers(1, 90))
    modulations = [data.draw(st.sampled_from(list(MODULATIONS))) for _ in range(2)]
    ours, oracle, *inputs = call_of(EVERY_INPUT, (*rows, width), torch.float32, *modulations)
    assert_same_bits(ours(*(draw_layout(data, x) for x in inputs)), ours(*inputs))
    assert_near(ours(*inputs), oracle(*inputs))


@pairwise(
    isa=ISAS,
    dtype=DTYPES,
    form=FORMS,
    shape=[(2, 0, 5), (7,), (2, 3, 5, 64), (2, 50, 300)],
    scale=list(MODULATIONS),
    shift=list(MODULATIONS),
)
def test_gradients(isa, dtype, form, shape, scale, shift):
    assert_gradients_near(*call_of(form, shape, dtype, scale, shift))


@pairwise(
    backend=BACKENDS, shape=[(128,), [4, 32]], elementwise_affine=[True, False], bias=[True, False]
)
def test_the_layer_takes_what_torchs_does(backend, shape, elementwise_affine, bias):
    arguments = shape, 0.1, elementwise_affine, bias
    ours, theirs = cpuops.LayerNorm(*arguments), torch.nn.LayerNorm(*arguments)
    x, residual, scale = torch.randn(3, 5, *shape)
    assert_near(ours(x), theirs(x))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    assert_near(ours(x, residual, scale, x[0]), theirs(x + residual) * (1 + scale) + x[0])
    with pytest.raises(ValueError, match="x must end with the features"):
        ours(x.mT)
