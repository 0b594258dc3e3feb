"""Half-precision linear layers, on CPUs where the patch widens them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.models.small_models import native_calls
from tests.support import run_python
from torch_cpuops.models.recognisers import linear as widening
from torch_cpuops.transformers import patch


@pytest.fixture(autouse=True)
def cpu_without_half_products(monkeypatch):
    monkeypatch.setattr(widening, "_HALF_DTYPES", (torch.bfloat16, torch.float16))
    monkeypatch.setattr(widening, "_ONEDNN_DTYPES", ())
    monkeypatch.setattr(widening, "_FEWEST_MULTIPLIES", 0)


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
    assert "widened_linear" in type(out.grad_fn).__name__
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
    monkeypatch.setattr(widening, "_ONEDNN_DTYPES", (torch.bfloat16,))
    assert not patch(nn.Linear(4, 4, dtype=torch.bfloat16)).entries


def test_a_fast_dtype_is_widened_just_while_onednn_is_off(monkeypatch):
    monkeypatch.setattr(widening, "_ONEDNN_DTYPES", (torch.bfloat16,))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    linear, x = patched_linear(torch.bfloat16), torch.randn(32, 40).bfloat16()
    compiled = torch.compile(linear, backend="aot_eager", fullgraph=True)
    with native_calls() as calls, torch.no_grad():
        torch.testing.assert_close(compiled(x), linear(x))
    assert calls["widened_linear"] >= 2
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    with native_calls() as calls:
        linear(x)
    assert not calls


@pytest.mark.skipif(not widening._IS_X86, reason="oneDNN's limit names an x86 set")
def test_bfloat16_is_widened_where_onednn_emulates_it():
    code = (
        "import torch, torch_cpuops\n"
        "print(len(torch_cpuops.patch(torch.nn.Linear(4, 4).bfloat16()).replaced))"
    )
    assert run_python("-c", code, ONEDNN_MAX_CPU_ISA="AVX512_CORE").stdout == "1\n"


@pytest.mark.parametrize("has_bf16", [False, True])
def test_onednns_claim_counts_only_with_the_instructions(monkeypatch, has_bf16):
    features = {"avx512_f": True, "avx512_vnni": True, "avx512_bf16": has_bf16}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert (torch.bfloat16 in widening._find_onednn_dtypes()) == has_bf16


def test_a_dynamic_length_stays_dynamic():
    linear, x = patched_linear(torch.bfloat16), torch.randn(33, 40).bfloat16()
    shapes = [{0: torch.export.Dim("rows", min=2, max=512)}]
    with torch.no_grad():
        program = torch.export.export(linear, (x,), dynamic_shapes=shapes).module()
        torch._dynamo.mark_dynamic(x, 0, min=2, max=512)
        compiled = torch.compile(linear, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x), linear(x))
        torch.testing.assert_close(program(x[:3]), linear(x[:3]))
    program(x).sum().backward()
    assert all(parameter.grad is not None for parameter in program.parameters())
