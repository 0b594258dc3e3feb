"""`cpuops::program` as PyTorch calls, and its fake."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_dtype, check_float, check_rank
from .._core.composite import register_fake, widen, without_autocast
from .._core.dispatch import disabled
from ..attention import encoder_attention
from ..packed import Curve, PackedMatrix, linear_with_signs
from . import steps as s
from .description import bound, parse


def program(
    text: str,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    mask: Tensor | None,
    batch: int,
    tokens: int,
    dtype: torch.dtype,
    skip_padding: bool,
) -> Tensor:
    steps, result = _checked(text, inputs, mask, batch, tokens)
    hidden = ~mask[..., None] if mask is not None and skip_padding else None
    buffers: list[Tensor] = []
    given = iter(inputs)

    def read(x: Any) -> Any:
        if isinstance(x, s.Span):
            return buffers[x.buffer].narrow(2, x.first, x.width)
        return widen(x).flatten().to(buffers[0].dtype) if isinstance(x, Tensor) else x

    with without_autocast(inputs[0]):
        for step in bound(steps, weights):
            if isinstance(step, s.Input):
                x = next(given).to(torch.promote_types(dtype, torch.float32))
                x = x.expand(batch, tokens, -1)
                buffers.append(x if hidden is None else x.masked_fill(hidden, 0))
            else:
                is_masked = skip_padding or getattr(step, "is_masked", False)
                fields = map(read, vars(step).values())
                buffers.append(_result(step, [*fields], read, mask if is_masked else None))
    out = read(result).to(dtype, copy=True).contiguous()
    return out if hidden is None else out.masked_fill(hidden, 0)


def _result(step: s.Step, fields: list[Any], read: Any, mask: Tensor | None) -> Tensor:
    match step:
        case s.Join(parts, factors):
            return torch.cat(
                [read(x) * factor for x, factor in zip(parts, factors, strict=True)], 2
            )
        case s.Add():
            return torch.add(*fields)
        case s.Multiply():
            return torch.mul(*fields)
        case s.Activate():
            return Curve(*fields[2:])(*fields[:2])
        case s.Clamp():
            return torch.clamp(*fields)
        case s.Norm():
            return _norm(*fields)
        case s.Project():
            return _project(*fields)
        case s.Rotate():
            return _rotate(*fields)
    assert isinstance(step, s.SelfAttend)
    return _attend(step, fields[:3], mask)


def _norm(
    x: Tensor,
    size: int,
    eps: float,
    subtracts_mean: bool,
    weight: Tensor | None,
    zero_centered: bool,
    bias: Tensor | None,
) -> Tensor:
    x = (F.layer_norm if subtracts_mean else F.rms_norm)(
        x.unflatten(2, (-1, size)), [size], eps=eps
    )
    if weight is not None:
        x = x * (weight.view(-1, size) + zero_centered)
    return (x if bias is None else x + bias.view(-1, size)).flatten(2)


def _project(x: Tensor, matrix: s.Matrix, bias: Tensor | None) -> Tensor:
    if matrix.format is None:
        return F.linear(x, matrix.data.to(x.dtype), bias)
    packed = PackedMatrix(matrix.data, matrix.format, matrix.outputs)
    return linear_with_signs(x, packed, bias, matrix.activations, matrix.signs, matrix.block_size)


def _rotate(
    x: Tensor, size: int, first: int, cos: Tensor, sin: Tensor, is_interleaved: bool
) -> Tensor:
    width = cos.shape[2]
    before, own, after = x.unflatten(2, (-1, size)).tensor_split([first, first + width], 3)
    if is_interleaved:
        partners = own.unflatten(3, (-1, 2)).flip(4).flatten(3)
    else:
        partners = own.roll(width // 2, 3)
    turned = own * cos[:, :, None] + partners * sin[:, :, None]
    return torch.cat([before, turned, after], 3).flatten(2)


def _attend(step: s.SelfAttend, operands: list[Tensor], mask: Tensor | None) -> Tensor:
    heads = step.heads, step.key_heads, step.key_heads
    q, k, v = (
        x.unflatten(2, (n, -1)).transpose(1, 2) for x, n in zip(operands, heads, strict=True)
    )
    is_seen = q.new_ones(1, 1, q.shape[2], q.shape[2], dtype=torch.bool)
    is_seen = is_seen.tril() if step.is_causal else is_seen
    is_seen = is_seen if mask is None else is_seen & mask[:, None, None]
    with disabled():
        return encoder_attention(q, k, v, is_seen, scale=step.scale).flatten(2)


def _checked(
    text: str, inputs: Sequence[Tensor], mask: Tensor | None, batch: int, tokens: int
) -> tuple[tuple[s.Step, ...], s.Span]:
    steps, result = parse(text)
    widths = [step.width for step in steps if isinstance(step, s.Input)]
    check_count(len(inputs), len(widths))
    for x, width in zip(inputs, widths, strict=True):
        check_float("an input", x)
        _check_broadcast("an input", x, [batch, tokens, width], "[batch or 1, tokens or 1, width]")
    if mask is not None:
        check_dtype("mask", mask, torch.bool)
        _check_broadcast("mask", mask, [batch, tokens], "[batch or 1, tokens]")
    return steps, result


def check_count(inputs: int, expected: int) -> None:
    if inputs != expected or not inputs:
        raise ValueError(f"inputs must have {expected or 'some'} tensors, got {inputs}")


def _check_broadcast(name: str, x: Tensor, sizes: list[int], layout: str) -> None:
    check_rank(name, x, len(sizes), layout)
    for axis, (size, whole) in enumerate(zip(x.shape, sizes, strict=True)):
        may_broadcast = axis < x.dim() - 1 and size == 1
        if not (may_broadcast or size == whole):
            raise ValueError(f"{name} must have shape {layout} = {sizes}, got {list(x.shape)}")


@register_fake("cpuops::program")
def _fake(
    text: str,
    _weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    mask: Tensor | None,
    batch: int,
    tokens: int,
    dtype: torch.dtype,
    _skip_padding: bool,
) -> Tensor:
    _, result = _checked(text, inputs, mask, batch, tokens)
    return inputs[0].new_empty(batch, tokens, result.width, dtype=dtype)
