"""The norms as PyTorch calls, and their fakes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import (
    check_choice,
    check_eps,
    check_float,
    check_has_last_axis,
    check_shape,
)
from .._core.composite import fake_gradients, register_fake, widen


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    zero_centered: bool,
    gate: Tensor | None,
    gate_activation: str,
) -> Tensor:
    _check(x, weight, eps, gate, gate_activation)
    out = widen(x)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    out = out * (1 + widen(weight) if zero_centered else weight)
    if gate is not None:
        out = out * (torch.sigmoid if gate_activation == "sigmoid" else F.silu)(widen(gate))
    return out.to(x.dtype).contiguous()


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
) -> Tensor:
    _check_layer_norm(x, weight, bias, eps, residual, scale, shift)
    out = widen(x) if residual is None else widen(x) + residual
    out = F.layer_norm(out, x.shape[-1:], eps=eps)
    if weight is not None:
        out = out * weight
    if bias is not None:
        out = out + bias
    if scale is not None:
        out = out * (1 + widen(scale))
    if shift is not None:
        out = out + shift
    return out.to(x.dtype).contiguous()


def check_options(eps: float, gate_activation: str) -> None:
    check_eps(eps)
    check_choice("gate_activation", gate_activation, "silu", "sigmoid", "swish")


def _check(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, gate_activation: str
) -> None:
    check_float("x", x)
    check_float("weight", weight, beside=x)
    check_has_last_axis("x", x)
    check_shape("weight", weight, x.shape[-1:], "x.shape[-1:]")
    if gate is not None:
        check_float("gate", gate, beside=x)
        check_shape("gate", gate, x.shape, "x.shape")
    check_options(eps, gate_activation)


def _check_layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
) -> None:
    check_float("x", x)
    check_has_last_axis("x", x)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_float(name, vector, beside=x)
            check_shape(name, vector, x.shape[-1:], "x.shape[-1:]")
    if residual is not None:
        check_float("residual", residual, beside=x)
        check_shape("residual", residual, x.shape, "x.shape")
    for name, rows in (("scale", scale), ("shift", shift)):
        if rows is not None:
            check_float(name, rows, beside=x)
            _check_broadcasts(name, rows, x)
    check_eps(eps)


def _check_broadcasts(name: str, rows: Tensor, x: Tensor) -> None:
    pairs = zip(rows.shape, x.shape[-rows.dim() :], strict=False)
    if not (
        1 <= rows.dim() <= x.dim()
        and rows.size(-1) == x.size(-1)
        and all(size == 1 or size == wanted for size, wanted in pairs)
    ):
        raise ValueError(
            f"{name} must have the last axis of x.shape = {list(x.shape)} "
            f"and broadcast to its others, got {list(rows.shape)}"
        )


@register_fake("cpuops::rms_norm")
def _fake(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    _zero_centered: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    _check(x, weight, eps, gate, gate_activation)
    return x.new_empty(x.shape)


@register_fake("cpuops::rms_norm_backward")
def _fake_backward(
    _grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _eps: float,
    _zero_centered: bool,
    gate: Tensor | None,
    _gate_activation: str,
) -> tuple[Tensor, ...]:
    return fake_gradients(x, weight, gate)


@register_fake("cpuops::layer_norm")
def _fake_layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    _check_layer_norm(x, weight, bias, eps, residual, scale, shift)
    return x.new_empty(x.shape)


@register_fake("cpuops::layer_norm_backward")
def _fake_layer_norm_backward(
    _grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _eps: float,
    *by_row: Tensor | None,
) -> tuple[Tensor, ...]:
    return fake_gradients(x, weight, bias, *by_row)
