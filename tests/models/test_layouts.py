"""A patched module takes whatever the stock one does."""

import copy

import pytest
import torch
from torch import nn
from transformers.activations import NewGELUActivation

from tests.models.small_models import build
from torch_cpuops.models.recognisers import linear as widening
from torch_cpuops.transformers import patch

MODULES = {
    "mlp": lambda: build("llama").model.layers[0].mlp,
    "norm": lambda: build("llama").model.norm,
    "torch_norm": lambda: nn.RMSNorm(32, eps=1e-6),
    "gelu": NewGELUActivation,
    "linear": lambda: nn.Linear(32, 1024).bfloat16(),
}
LAYOUTS = {
    "jagged": lambda x: torch.nested.nested_tensor(x.split([3, 11]), layout=torch.jagged),
    "nested": lambda x: torch.nested.nested_tensor(list(x.split([3, 11]))),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
}


@pytest.fixture(params=MODULES)
def stock_patched_input(request, monkeypatch):
    monkeypatch.setattr(widening, "_HALF_DTYPES", (torch.bfloat16,))
    monkeypatch.setattr(widening, "_ONEDNN_DTYPES", ())
    stock = MODULES[request.param]()
    patched = copy.deepcopy(stock)
    assert patch(patched).replaced
    return stock, patched, torch.randn(14, 32).to(next(stock.parameters(), torch.ones(())))


def outcome(module, x):
    try:
        out = module(x)
    except (RuntimeError, NotImplementedError) as error:
        return type(error), []
    return out.layout, list(out.unbind()) if out.is_nested else [out.to_dense()]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@torch.no_grad()
def test_nested_and_sparse_inputs(stock_patched_input, layout):
    stock, patched, x = stock_patched_input
    (kind, values), (stock_kind, stock_values) = (outcome(m, layout(x)) for m in (patched, stock))
    assert kind == stock_kind
    torch.testing.assert_close(values, stock_values)


def test_batched_gradients(stock_patched_input):
    stock, patched, x = stock_patched_input
    grads = torch.randn(3, *stock(x.requires_grad_()).shape).to(x)
    actual, expected = (
        torch.autograd.grad(module(x), [x, *module.parameters()], grads, is_grads_batched=True)
        for module in (patched, stock)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()
