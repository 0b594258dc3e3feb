import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from tests.support import (
    OpsCalled,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    draw_layout,
)
from torch_cpuops.widened import widened_linear


def test_a_row_has_the_same_bits_in_any_batch(isa, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((401, 300), (531, 300), (531,)))
    whole = widened_linear(x, weight, bias)
    assert whole.dtype == dtype
    assert_near(whole, F.linear(x.double(), weight.double(), bias.double()))
    for rows in (*range(14), 192, 193):
        assert_same_bits(widened_linear(x[:rows], weight, bias), whole[:rows])


@given(data=st.data())
def test_any_shape_and_strides(isa, data):
    shape = data.draw(st.lists(st.integers(0, 7), max_size=3))
    outputs, inputs = data.draw(st.integers(0, 140)), data.draw(st.integers(0, 300))
    operands = [
        torch.randn(s).bfloat16() for s in ((*shape, inputs), (outputs, inputs), (outputs,))
    ]
    result = widened_linear(*(draw_layout(data, x) for x in operands))
    assert result.is_contiguous()
    assert_near(result, F.linear(*(x.double() for x in operands)))


def test_gradients(isa, dtype):
    operands = (torch.randn(shape).to(dtype) for shape in ((3, 70, 200), (270, 200), (270,)))
    assert_gradients_near(widened_linear, F.linear, *operands)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_operand_costs_no_product(frozen):
    operands = [torch.randn(5, 8, requires_grad=i != frozen) for i in range(2)]
    out = widened_linear(*operands)
    with OpsCalled() as recorder:
        out.sum().backward()
    assert recorder.names == ["widened_linear"]


def test_flops_are_counted_as_linears_are():
    def flops(function):
        x, weight = torch.randn(2, 5, 8, requires_grad=True), torch.randn(7, 8, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            function(x, weight).sum().backward()
        return counter.get_total_flops()

    assert flops(widened_linear) == flops(F.linear) == 3 * 2 * 10 * 8 * 7
