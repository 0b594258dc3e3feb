"""Attention as functions."""

import torch
from torch import Tensor

from .._core.checks import check_number
from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import composite

_decode_attention = ops.decode_attention.default
_encoder_attention = ops.encoder_attention.default

LARGEST_HEAD = 256  # beyond which PyTorch is faster


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    starts: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Causal softmax attention of the last `T` of `S` positions, `[B, H, T, V]`.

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


def encoder_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float | None = None
) -> Tensor:
    """Softmax attention that is not causal. The result is `[B, T, H, V]`.

    Args:
        q: `[B, H, T, K]`.
        k, v: `[B, HK, S, K]` and `[B, HK, S, V]`, in any float dtype.
        mask: bool `[B or 1, H or 1, T or 1, S]`, true where a query sees a key. A query that sees
            none gives zeros.
        scale: of the scores; `K ** -0.5` by default.
    """
    has_kernel = uses_kernel(q, k, v)
    if not has_kernel and is_traced(q, k, v):
        return record(encoder_attention, q, k, v, mask, scale=scale)
    if scale is not None:
        check_number("scale", scale)
    if has_kernel:
        return call(_encoder_attention, q, k, v, mask, scale)
    return composite.encoder_attention(q, k, v, mask, scale)


def may_replace_sdpa(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether a layer loses nothing by calling `encoder_attention` in place of PyTorch's."""
    # Training keeps PyTorch's, whose backward pass is faster. A stored program may be trained.
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return False
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return False
    return (
        uses_kernel(q, k, v)
        and q.dtype is k.dtype is v.dtype
        and not torch.is_autocast_enabled("cpu")
        and q.size(-1) <= LARGEST_HEAD
    )


def has_plain_shapes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """PyTorch also broadcasts, takes other ranks, and adds a float mask to the scores."""
    if q.is_nested or not q.dim() == k.dim() == v.dim() == 4:
        return False
    (batch, heads, _, _), (key_batch, key_heads, positions, _) = q.shape, k.shape
    if batch != key_batch or heads % key_heads or v.shape[:3] != k.shape[:3]:
        return False
    if mask is None:
        return True
    return mask.dtype is torch.bool and mask.dim() == 4 and mask.size(3) == positions
