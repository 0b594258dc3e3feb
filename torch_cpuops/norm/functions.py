"""The norms as functions."""

import torch
from torch import Tensor

from .._core.checks import (
    check_float,
    check_has_last_axis,
    check_number,
)
from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import composite

_rms_norm = ops.rms_norm.default
_layer_norm = ops.layer_norm.default


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
    zero_centered: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis.

    With `zero_centered` the scale is `1 + weight`. A `gate`, shaped like `x`, multiplies the result
    by its `"silu"` or `"sigmoid"`. As in PyTorch, no `weight` means a scale of one, and no `eps`
    means the machine epsilon of the arithmetic.
    """
    has_kernel = uses_kernel(x, weight, gate)
    if not has_kernel and is_traced(x, weight, gate):
        return record(
            rms_norm,
            x,
            weight,
            eps=eps,
            zero_centered=zero_centered,
            gate=gate,
            gate_activation=gate_activation,
        )
    if weight is None or eps is None:
        check_float("x", x)
        check_has_last_axis("x", x)
        if weight is None:
            weight = x.new_full(x.shape[-1:], not zero_centered)
        if eps is None:
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if has_kernel:
        check_number("eps", eps)
        return call(_rms_norm, x, weight, eps, zero_centered, gate, gate_activation)
    return composite.rms_norm(x, weight, eps, zero_centered, gate, gate_activation)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """LayerNorm of `x + residual` over the last axis, times `1 + scale`, plus `shift`.

    `residual` is shaped like `x`. `scale` and `shift` have its last axis and broadcast to its
    others, as a diffusion model's `[B, 1, D]` do.
    """
    has_kernel = uses_kernel(x, weight, bias, residual, scale, shift)
    if not has_kernel and is_traced(x, weight, bias, residual, scale, shift):
        return record(
            layer_norm, x, weight, bias, eps=eps, residual=residual, scale=scale, shift=shift
        )
    if has_kernel:
        check_number("eps", eps)
        return call(_layer_norm, x, weight, bias, eps, residual, scale, shift)
    return composite.layer_norm(x, weight, bias, eps, residual, scale, shift)
