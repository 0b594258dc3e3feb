"""`F.linear` on float32 arithmetic, which `patch` uses where half precision has no fast product."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ._checks import check_float, check_shape
from ._composite import register_fake, widen, without_autocast
from ._dispatch import call, runs_native
from ._library import ops

_linear = ops.widened_linear.default


def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once to the dtype of `x`."""
    if runs_native(x, weight, bias):
        return call(_linear, x, weight, bias)
    check_float("x", x)
    check_float("weight", weight)
    check_shape("weight", weight, (weight.size(0), x.size(-1)), "[N, K]")
    if bias is not None:
        check_float("bias", bias)
        check_shape("bias", bias, weight.shape[:1], "[N]")
    wide = widen(x)
    with without_autocast(x):
        out = F.linear(wide, weight.to(wide.dtype), None if bias is None else bias.to(wide.dtype))
    return out.to(x.dtype)


@register_fake("cpuops::widened_linear")
def _fake(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.size(0))


@register_flop_formula(ops.widened_linear)
def _flops(x: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * math.prod(x) * weight[0]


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
