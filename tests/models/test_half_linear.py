"""Half-precision linear layers, on CPUs where the patch widens them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_cpuops.transformers import _linear, patch


@pytest.fixture(autouse=True)
def cpu_without_half_products(monkeypatch):
    monkeypatch.setattr(_linear, "_SLOW_DTYPES", (torch.bfloat16, torch.float16))
    monkeypatch.setattr(_linear, "_FEWEST_MULTIPLIES", 0)
    monkeypatch.setattr(_linear, "_PANEL_ELEMENTS", 1)  # the narrowest panels, so there are several


def patched_linear(dtype, bias=True):
    torch.manual_seed(0)
    linear = nn.Linear(40, 601, bias=bias, dtype=dtype)
    assert patch(linear).replaced
    return linear


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(40,), (0, 40), (1, 1, 40), (33, 40), (3, 17, 40)])
@pytest.mark.parametrize("bias", [True, False])
def test_values_and_gradients_are_float64s_rounded(dtype, shape, bias):
    linear = patched_linear(dtype, bias)
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True), *linear.parameters()]
    out = linear(leaves[0])
    assert "_Product" in type(out.grad_fn).__name__
    grad = torch.randn_like(out)
    exact_leaves = [leaf.detach().double().requires_grad_() for leaf in leaves]
    exact = F.linear(*exact_leaves)
    actual = [out, *torch.autograd.grad(out, leaves, grad)]
    expected = [exact, *torch.autograd.grad(exact, exact_leaves, grad.double())]
    torch.testing.assert_close(actual, [tensor.to(dtype) for tensor in expected])


def test_frozen_weights_and_double_backward():
    linear = patched_linear(torch.bfloat16).requires_grad_(False)
    x = torch.randn(40, 20, dtype=torch.bfloat16).T.requires_grad_()
    results = []
    for forward in (linear, lambda x: F.linear(x, linear.weight, linear.bias)):
        (grad,) = torch.autograd.grad(forward(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.sum(), x)[0])
    assert (results[0] - results[1]).norm() < 0.01 * results[1].norm()


def test_compile_and_torch_func():
    linear, x = patched_linear(torch.bfloat16), torch.randn(2, 32, 40, dtype=torch.bfloat16)
    expected = F.linear(x, linear.weight, linear.bias)
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(linear, backend="aot_eager", fullgraph=True)(x), expected
    )
    torch.testing.assert_close(torch.vmap(linear)(x), expected, atol=0.02, rtol=0.02)


def test_mistakes_raise_as_before():
    linear = patched_linear(torch.bfloat16)
    with pytest.raises(RuntimeError, match="dtype"):
        linear(torch.randn(32, 40))
    with pytest.raises(RuntimeError, match="shapes"):
        linear(torch.randn(32, 41, dtype=torch.bfloat16))


def test_fast_dtypes_are_not_touched(monkeypatch):
    assert not patch(nn.Linear(4, 4)).entries
    monkeypatch.setattr(_linear, "_SLOW_DTYPES", ())
    assert not patch(nn.Linear(4, 4, dtype=torch.bfloat16)).entries


def test_a_dynamic_length_stays_dynamic():
    linear, x = patched_linear(torch.bfloat16), torch.randn(33, 40).bfloat16()
    shapes = [{0: torch.export.Dim("rows", min=2, max=512)}]
    with torch.no_grad():
        program = torch.export.export(linear, (x,), dynamic_shapes=shapes).module()
        torch._dynamo.mark_dynamic(x, 0, min=2, max=512)
        compiled = torch.compile(linear, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x), linear(x))
        torch.testing.assert_close(program(x[:3]), linear(x[:3]))
