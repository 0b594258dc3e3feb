"""Decode attention as a function."""

from torch import Tensor

from .._core.checks import check_number
from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import composite

_decode_attention = ops.decode_attention.default


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    starts: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Causal softmax attention of the last `T` of `S` positions, `[B, H, T, V]`, without gradients.

    Args:
        q: `[B, H, T, K]`.
        k, v: `[B, HK, S, K]` and `[B, HK, S, V]`, new tokens included, in any float dtype. A view
            of a larger cache is read where it lies.
        scale: of the scores; `K ** -0.5` by default.
        starts: `[B]`, each row's first position after its left padding. Padding gives zeros.
        gate: `[B, H, T, V]`, whose sigmoid multiplies the result.
    """
    has_kernel = uses_kernel(q, k, v, gate)
    if not has_kernel and is_traced(q, k, v, gate):
        return record(decode_attention, q, k, v, scale=scale, starts=starts, gate=gate)
    if scale is not None:
        check_number("scale", scale)
    if has_kernel:
        return call(_decode_attention, q, k, v, scale, starts, gate)
    return composite.decode_attention(q, k, v, scale, starts, gate)
