"""The activations as functions.

The gated ones take one tensor whose last axis is `[gate | up]`, or `[up | gate]` when `swapped`, or
two tensors of one shape, the gate first. With `out` they write there and give no gradients.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .._core.checks import check_number
from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record, record_write
from .._core.library import ops
from . import composite

_silu, _silu_out = ops.silu_and_mul.default, ops.silu_and_mul_out.default
_situ, _situ_out = ops.situ_glu.default, ops.situ_glu_out.default
_geglu, _geglu_out = ops.gelu_and_mul.default, ops.gelu_and_mul_out.default
_gelu, _gelu_out = ops.gelu.default, ops.gelu_out.default


def silu_and_mul(
    x: Tensor, up: Tensor | None = None, *, swapped: bool = False, out: Tensor | None = None
) -> Tensor:
    """`silu(gate) * up`."""
    if not uses_kernel(x, up, out):
        if is_traced(x, up, out):
            return _record(silu_and_mul, out, x, up, swapped=swapped)
        return composite.gated(composite.silu_formula, x, up, swapped, out)
    if out is None:
        return call(_silu, x, up, swapped)
    call(_silu_out, out, x, up, swapped)
    return out


def situ_glu(
    x: Tensor,
    up: Tensor | None = None,
    *,
    beta: float = 4.0,
    linear_beta: float | None = 25.0,
    swapped: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`beta * tanh(gate / beta) * sigmoid(gate) * linear_beta * tanh(up / linear_beta)`.

    `linear_beta=None` leaves `up` uncapped.
    """
    if not uses_kernel(x, up, out):
        if is_traced(x, up, out):
            return _record(
                situ_glu, out, x, up, beta=beta, linear_beta=linear_beta, swapped=swapped
            )
        formula = partial(composite.situ_formula, beta, linear_beta)
        return composite.gated(formula, x, up, swapped, out)
    check_number("beta", beta)
    if linear_beta is not None:
        check_number("linear_beta", linear_beta)
    if out is None:
        return call(_situ, x, up, swapped, beta, linear_beta)
    call(_situ_out, out, x, up, swapped, beta, linear_beta)
    return out


def gelu_and_mul(
    x: Tensor,
    up: Tensor | None = None,
    *,
    approximate: str = "none",
    swapped: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`gelu(gate) * up`."""
    if not uses_kernel(x, up, out):
        if is_traced(x, up, out):
            return _record(gelu_and_mul, out, x, up, approximate=approximate, swapped=swapped)
        return composite.gated(partial(composite.gelu_formula, approximate), x, up, swapped, out)
    if out is None:
        return call(_geglu, x, up, swapped, approximate)
    call(_geglu_out, out, x, up, swapped, approximate)
    return out


def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """GELU: exact (`"none"`), `"tanh"`, or `"quick"`, which is `x * sigmoid(1.702 * x)`."""
    if not uses_kernel(x, out):
        if is_traced(x, out):
            return _record(gelu, out, x, approximate=approximate)
        return composite.gelu(x, approximate, out)
    if out is None:
        return call(_gelu, x, approximate)
    call(_gelu_out, out, x, approximate)
    return out


def _record(function: Callable[..., Tensor], out: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    if out is None:
        return record(function, *args, **kwargs)
    return record_write(function, *args, **kwargs, out=out)
