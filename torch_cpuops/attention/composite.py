"""Attention as PyTorch calls, and its fakes."""

import torch
from torch import Tensor

from .._core.checks import (
    check_between,
    check_dtype,
    check_float,
    check_integer,
    check_rank,
    check_shape,
    has_values,
)
from .._core.composite import fake_gradients, register_fake, widen, without_autocast


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, starts: Tensor | None, gate: Tensor | None
) -> Tensor:
    _check_decode(q, k, v, starts, gate)
    check_scale(scale)
    tokens, positions = q.size(2), k.size(2)
    place = torch.arange(positions, device=q.device)
    is_real = torch.ones_like(place, dtype=torch.bool)[None]
    if starts is not None:
        if has_values(starts) and len(wrong := starts[(starts < 0) | (starts > positions)]):
            raise IndexError(f"starts must be from 0 to {positions}, got {int(wrong[0])}")
        is_real = place >= starts.to(q.device)[:, None]
    is_seen = is_real[:, None] & (place <= place[positions - tokens :, None])
    k, v = (widen(x).where(is_real[:, None, :, None], 0) for x in (k, v))
    out = _attend(q, k, v, is_seen[:, None], scale)
    if gate is not None:
        out = out * widen(gate).sigmoid()
    return out.to(q.dtype).contiguous()


def encoder_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    _check_encoder(q, k, v, mask)
    check_scale(scale)
    is_seen = None if mask is None else mask.to(q.device)
    return _attend(q, k, v, is_seen, scale).to(q.dtype).transpose(1, 2).contiguous()


def _attend(q: Tensor, k: Tensor, v: Tensor, is_seen: Tensor | None, scale: float | None) -> Tensor:
    groups = (k.size(1), q.size(1) // k.size(1))
    grouped = widen(q).unflatten(1, groups) * (q.size(3) ** -0.5 if scale is None else scale)
    keys, values = (t.to(grouped.dtype)[:, :, None] for t in (k, v))
    with without_autocast(q):
        scores = (grouped @ keys.mT).flatten(1, 2)
        if is_seen is None:
            weights = scores.softmax(-1)
        else:
            weights = scores.where(is_seen, -torch.inf).softmax(-1).where(is_seen, 0)
        return (weights.unflatten(1, groups) @ values).flatten(1, 2)


def check_scale(scale: float | None) -> None:
    if scale is not None:
        check_between("scale", scale, -1e30, 1e30)


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_float("q", q)
    check_float("k", k, beside=q)
    check_float("v", v, beside=q)
    check_rank("q", q, 4, "[B, H, T, K]")
    check_rank("k", k, 4, "[B, HK, S, K]")
    check_rank("v", v, 4, "[B, HK, S, V]")
    (batch, heads, _, size), (_, key_heads, positions, _) = q.shape, k.shape
    check_shape("k", k, [batch, key_heads, positions, size], "[B, HK, S, K]")
    check_shape("v", v, [batch, key_heads, positions, v.size(3)], "[B, HK, S, V]")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"q must have a multiple of k's {key_heads} heads, got {heads}")
    if size == 0:
        raise ValueError(f"q must have K of at least 1, got {list(q.shape)}")


def _check_decode(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, gate: Tensor | None
) -> None:
    _check_heads(q, k, v)
    (batch, heads, tokens, _), positions = q.shape, k.size(2)
    if positions < tokens:
        raise ValueError(f"k must hold at least q's {tokens} tokens, got {positions}")
    if gate is not None:
        check_float("gate", gate, beside=q)
        check_shape("gate", gate, [batch, heads, tokens, v.size(3)], "[B, H, T, V]")
    if starts is not None:
        check_integer("starts", starts)
        check_shape("starts", starts, [batch], "[B]")


def _check_encoder(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    _check_heads(q, k, v)
    if mask is not None:
        layout = "[B or 1, H or 1, T or 1, S]"
        check_dtype("mask", mask, torch.bool)
        check_rank("mask", mask, 4, layout)
        sizes = [1 if mask.size(axis) == 1 else q.size(axis) for axis in range(3)]
        check_shape("mask", mask, [*sizes, k.size(2)], layout)


@register_fake("cpuops::decode_attention")
def _fake_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _scale: float | None = None,
    starts: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    _check_decode(q, k, v, starts, gate)
    return q.new_empty(*q.shape[:3], v.size(3))


@register_fake("cpuops::encoder_attention")
def _fake_encoder(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, _scale: float | None = None
) -> Tensor:
    _check_encoder(q, k, v, mask)
    return q.new_empty(q.size(0), q.size(2), q.size(1), v.size(3))


@register_fake("cpuops::decode_attention_backward")
def _fake_decode_backward(
    _grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _scale: float | None,
    _starts: Tensor | None,
    gate: Tensor | None,
) -> tuple[Tensor, ...]:
    return fake_gradients(q, k, v, gate)


@register_fake("cpuops::encoder_attention_backward")
def _fake_encoder_backward(
    _grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _mask: Tensor | None, _scale: float | None
) -> tuple[Tensor, ...]:
    return fake_gradients(q, k, v)
