"""The activations as PyTorch calls, and their fakes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import (
    check_between,
    check_choice,
    check_dtype,
    check_float,
    check_has_last_axis,
    check_no_gradients,
    check_shape,
)
from .._core.composite import fake_gradients, register_fake, widen

Formula = Callable[[Tensor, Tensor], Tensor]


def check_caps(beta: float, linear_beta: float | None) -> None:
    check_between("beta", beta, 1e-30, 1e30)
    if linear_beta is not None:
        check_between("linear_beta", linear_beta, 1e-30, 1e30)


def check_approximate(approximate: str) -> None:
    check_choice("approximate", approximate, "none", "tanh", "quick")


def silu_formula(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def situ_formula(beta: float, linear_beta: float | None, gate: Tensor, up: Tensor) -> Tensor:
    check_caps(beta, linear_beta)
    if linear_beta is not None:
        up = linear_beta * torch.tanh(up / linear_beta)
    return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * up


def gelu_formula(approximate: str, gate: Tensor, up: Tensor) -> Tensor:
    return gelu(gate, approximate) * up


def gelu(x: Tensor, approximate: str, out: Tensor | None = None) -> Tensor:
    _check_gelu(out, x, approximate)
    if out is not None:
        check_no_gradients(out=out, x=x)
    wide = widen(x)
    if approximate == "quick":
        result = wide * torch.sigmoid(1.702 * wide)
    else:
        result = F.gelu(wide, approximate=approximate)
    return result.to(x.dtype).contiguous() if out is None else out.copy_(result)


def _check_gelu(out: Tensor | None, x: Tensor, approximate: str = "none") -> None:
    check_float("x", x)
    if out is not None:
        check_dtype("out", out, x.dtype, beside=x)
        check_shape("out", out, x.shape, "x.shape")
    check_approximate(approximate)


def gated(
    formula: Formula, x: Tensor, up: Tensor | None, swapped: bool, out: Tensor | None
) -> Tensor:
    shape = _checked_shape(x, up, out)
    if out is not None:
        check_no_gradients(out=out, x=x, up=up)
    gate = x
    if up is None:
        first, second = x[..., : shape[-1]], x[..., shape[-1] :]
        gate, up = (second, first) if swapped else (first, second)
    result = formula(widen(gate), widen(up))
    return result.to(x.dtype).contiguous() if out is None else out.copy_(result)


def _checked_shape(x: Tensor, up: Tensor | None, out: Tensor | None) -> tuple[int, ...]:
    check_float("x", x)
    shape = tuple(x.shape)
    if up is not None:
        check_dtype("up", up, x.dtype, beside=x)
        check_shape("up", up, shape, "x.shape")
    else:
        check_has_last_axis("x", x)
        if shape[-1] % 2:
            raise ValueError(f"x holds gate and up, so its last axis must be even, got {[*shape]}")
        shape = (*shape[:-1], shape[-1] // 2)
    if out is not None:
        check_dtype("out", out, x.dtype, beside=x)
        check_shape("out", out, shape, "gate.shape")
    return shape


def _fake(x: Tensor, up: Tensor | None = None, *_: object) -> Tensor:
    return x.new_empty(_checked_shape(x, up, None))


def _fake_out(out: Tensor, x: Tensor, up: Tensor | None = None, *_: object) -> None:
    _checked_shape(x, up, out)


def _fake_backward(_grad: Tensor, x: Tensor, up: Tensor | None, *_: object) -> tuple[Tensor, ...]:
    return fake_gradients(x, up)


for _name in ("silu_and_mul", "situ_glu", "gelu_and_mul"):
    register_fake(f"cpuops::{_name}")(_fake)
    register_fake(f"cpuops::{_name}_out")(_fake_out)
    register_fake(f"cpuops::{_name}_backward")(_fake_backward)
register_fake("cpuops::gelu")(lambda x, *_: x.new_empty(x.shape))
register_fake("cpuops::gelu_out")(_check_gelu)
register_fake("cpuops::gelu_backward")(lambda _grad, x, *_: x.new_empty(x.shape))
