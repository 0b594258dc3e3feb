"""Rounding that keeps a change far smaller than a format's step, as a fine-tune's is.

Weights that came from a packed matrix lie on its grid, so the nearest code of a slightly changed
one is its old code. Here a change of a tenth of a step moves a tenth of the codes instead. That is
right on average, and in 8 bits its noise costs little.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import r8
from .formats import R8
from .functions import embedding
from .matrix import PackedMatrix, dense_rows, factors_of, pack, row_slices, split_rows
from .quantizers import quantize, stored_scales

FINE = "Q8_0"
_BLOCK = 32
_LARGEST_CODE = 127
_LARGEST_NEW_CODE = 123  # leaves room, so that the next change keeps the scale
_MOST_DRIFT = 16  # of an R8 column's size from its factor
_SEED = 0x5EED_C0DE  # not one that a user may have drawn the weights from


def changed(
    matrix: PackedMatrix, change_of: Callable[[slice, Tensor], Tensor], turn: int = 0
) -> PackedMatrix:
    """The matrix plus `change_of(rows, their values)`, in Q8_0, or in R8 if it was.

    `turn` chooses the codes that move. With the same one, the opposite change gives the values
    back, but for the few blocks that needed a new scale.
    """
    generator, blocks = torch.Generator().manual_seed(_SEED + turn), []
    if matrix.format == R8:
        return pack(_changed_r8(matrix, change_of, generator).to(matrix.data.device), R8)
    for part in row_slices(matrix.out_features, matrix.in_features):
        rows = torch.arange(part.start, part.stop, device=matrix.data.device)
        old = dense_rows(matrix, rows)
        old, change = (x.unflatten(1, (-1, _BLOCK)) for x in (old, change_of(part, old)))
        chances = torch.rand(old.shape, generator=generator, device="cpu").to(old.device)
        blocks.append(_blocks(old, change, _grid(matrix, rows), chances))
    return pack(torch.cat(blocks), FINE)


def _drawn(steps: Tensor, chances: Tensor) -> Tensor:
    return steps.sign() * (steps.abs() + chances).floor()


def _is_small(steps: Tensor) -> Tensor:
    """Other changes survive plain rounding."""
    return steps.square().mean(-1, keepdim=True) < 0.25


def _changed_r8(
    matrix: PackedMatrix, change_of: Callable[[slice, Tensor], Tensor], generator: torch.Generator
) -> Tensor:
    """Its blocks. While the columns' factors still fit, unchanged rows keep their bytes."""
    parts = list(row_slices(matrix.out_features, matrix.in_features))
    numbers = torch.arange(matrix.out_features, device=matrix.data.device)
    weight = torch.empty(matrix.out_features, matrix.in_features, device="cpu", dtype=torch.float32)

    def dense(part: slice) -> Tensor:
        return embedding(numbers[part], matrix, weight, None, 0)

    for part in parts:
        weight[part] = (old := dense(part)) + change_of(part, old)
    ratios, factors = r8.column_ratios(weight), factors_of(matrix).cpu()
    if ((ratios > _MOST_DRIFT * factors.abs()) | (factors.abs() > _MOST_DRIFT * ratios)).any():
        return r8.quantize(weight)

    blocks = []
    for part in parts:
        codes, scales = (x.flatten(1).cpu() for x in split_rows(matrix, numbers[part])[:2])
        change = r8.rotate_weights(weight[part] - dense(part).cpu(), factors)
        new = r8.rotate_weights(weight[part], factors)
        chances = torch.rand(codes.shape, generator=generator, device="cpu")
        steps = change / scales
        kept = codes + _drawn(steps, chances)
        fits = (r8.bounded(kept) == kept).all(-1, keepdim=True)
        least = r8.scales_for(new)
        roomy = least * (_LARGEST_CODE / _LARGEST_NEW_CODE)
        moved = (codes * scales / roomy).round() + _drawn(change / roomy, chances)
        small = r8.stored_rows(scales.where(fits, roomy), kept.where(fits, moved))
        blocks.append(small.where(_is_small(steps), r8.stored_rows(least, (new / least).round())))
    return torch.cat([*blocks, r8.stored_factors(factors)])


def _grid(matrix: PackedMatrix, rows: Tensor) -> Tensor:
    """What each run of 32 weights is a multiple of, or NaN."""
    levels, scales, minimums = split_rows(matrix, rows)
    if minimums is not None or levels.size(-1) < _BLOCK:
        return scales.new_full((1,), torch.nan)
    return scales.flatten(1).repeat_interleave(levels.size(-1) // _BLOCK, 1)[..., None].abs()


def _blocks(old: Tensor, change: Tensor, grid: Tensor, chances: Tensor) -> Tensor:
    new = old + change
    largest = new.abs().amax(-1, keepdim=True)

    def codes_for(scales: Tensor) -> Tensor:
        steps = change / scales
        drawn = (old / scales).round() + _drawn(steps, chances)
        return torch.where(_is_small(steps) & (new != 0), drawn, (new / scales).round())

    kept = (grid / (_LARGEST_NEW_CODE * grid / largest).floor().clamp(min=1)).half()
    fits = (codes_for(kept.float()).abs() <= _LARGEST_CODE).all(-1, keepdim=True) & kept.isfinite()
    scales = torch.where(fits, kept, stored_scales(largest / _LARGEST_NEW_CODE, new))
    codes = codes_for(scales.float()).nan_to_num(0).clamp(-_LARGEST_CODE, _LARGEST_CODE)
    parts = scales.view(torch.uint8), codes.to(torch.int8).view(torch.uint8)
    return torch.cat(parts, -1).flatten(1)


def rounded(weight: Tensor, format: str, is_changed: bool) -> PackedMatrix:
    """`weight` in `format`, or in 8 bits if it `is_changed`."""
    nearest = pack(quantize(weight, format), format)
    if not is_changed:
        return nearest
    return changed(nearest, lambda rows, old: weight.detach()[rows].float() - old)


def drawn_floats(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight` in a narrower `dtype`, whose values are such a grid too."""
    nearest = weight.to(dtype)
    miss = weight - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(miss).to(dtype))
    chances = torch.rand(weight.shape, generator=torch.Generator().manual_seed(_SEED), device="cpu")
    return other.where(chances.to(weight.device) < miss / (other - nearest), nearest)
