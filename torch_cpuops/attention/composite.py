"""Decode attention as PyTorch calls, and its fake."""

import torch
from torch import Tensor

from .._core.checks import (
    check_between,
    check_float,
    check_integer,
    check_rank,
    check_shape,
    has_values,
)
from .._core.composite import register_fake, widen, without_autocast


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, starts: Tensor | None, gate: Tensor | None
) -> Tensor:
    _check(q, k, v, starts, gate)
    if scale is not None:
        check_between("scale", scale, -1e30, 1e30)
    for name, tensor in {"q": q, "k": k, "v": v, "gate": gate}.items():
        if torch.is_grad_enabled() and tensor is not None and tensor.requires_grad:
            raise ValueError(
                f"{name} requires a gradient, which cpuops::decode_attention does not give; "
                "call it under torch.no_grad()"
            )
    (_, heads, tokens, size), (_, key_heads, positions, _) = q.shape, k.shape
    place = torch.arange(positions, device=q.device)
    is_real = torch.ones_like(place, dtype=torch.bool)[None]
    if starts is not None:
        if has_values(starts) and len(wrong := starts[(starts < 0) | (starts > positions)]):
            raise IndexError(f"starts must be from 0 to {positions}, got {int(wrong[0])}")
        is_real = place >= starts.to(q.device)[:, None]
    is_seen = (is_real[:, None] & (place <= place[positions - tokens :, None]))[:, None, None]

    grouped = widen(q).unflatten(1, (key_heads, heads // key_heads))
    keys, values = (t.to(grouped.dtype).where(is_real[:, None, :, None], 0) for t in (k, v))
    with without_autocast(q):
        scores = grouped * (size**-0.5 if scale is None else scale) @ keys[:, :, None].mT
        weights = scores.where(is_seen, -torch.inf).softmax(-1).where(is_seen, 0)
        out = (weights @ values[:, :, None]).flatten(1, 2)
    if gate is not None:
        out = out * widen(gate).sigmoid()
    return out.to(q.dtype).contiguous()


def _check(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, gate: Tensor | None) -> None:
    check_float("q", q)
    check_float("k", k, beside=q)
    check_float("v", v, beside=q)
    check_rank("q", q, 4, "[B, H, T, K]")
    check_rank("k", k, 4, "[B, HK, S, K]")
    check_rank("v", v, 4, "[B, HK, S, V]")
    (batch, heads, tokens, size), (_, key_heads, positions, _) = q.shape, k.shape
    check_shape("k", k, [batch, key_heads, positions, size], "[B, HK, S, K]")
    check_shape("v", v, [batch, key_heads, positions, v.size(3)], "[B, HK, S, V]")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"q must have a multiple of k's {key_heads} heads, got {heads}")
    if size == 0:
        raise ValueError(f"q must have K of at least 1, got {list(q.shape)}")
    if positions < tokens:
        raise ValueError(f"k must hold at least q's {tokens} tokens, got {positions}")
    if gate is not None:
        check_float("gate", gate, beside=q)
        check_shape("gate", gate, [batch, heads, tokens, v.size(3)], "[B, H, T, V]")
    if starts is not None:
        check_integer("starts", starts)
        check_shape("starts", starts, [batch], "[B]")


@register_fake("cpuops::decode_attention")
def _fake(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _scale: float | None = None,
    starts: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    _check(q, k, v, starts, gate)
    return q.new_empty(*q.shape[:3], v.size(3))
