"""RMSNorm as PyTorch calls, and its fakes."""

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
