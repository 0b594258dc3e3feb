"""The widened product as a function, and its gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import composite

_linear = ops.widened_linear.default


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once to the dtype of `x`."""
    if uses_kernel(x, weight, bias):
        return call(_linear, x, weight, bias)
    if is_traced(x, weight, bias):
        return record(widened_linear, x, weight, bias)
    return composite.widened_linear(x, weight, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """In Python, unlike the other ops': it skips frozen weights, and is differentiable itself."""
    x, weight = ctx.saved_tensors
    needs_x, needs_weight, *needs_bias = ctx.needs_input_grad
    rows = _as_rows(grad)
    return (
        widened_linear(grad, weight.T) if needs_x else None,
        widened_linear(rows.T, _as_rows(x).T) if needs_weight else None,
        rows.sum(0) if any(needs_bias) else None,
    )


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.size(-1))


torch.library.register_autograd("cpuops::widened_linear", _backward, setup_context=_save)
