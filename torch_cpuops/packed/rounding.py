"""Rounding that keeps a change far smaller than a format's step, as a fine-tune's is.

Weights that came from a packed matrix lie on its grid, so the nearest code of a slightly changed
one is its old code. Here a change of a tenth of a step moves a tenth of the codes instead. That is
right on average, and in Q8_0 its noise costs little.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .matrix import PackedMatrix, dense_rows, pack, row_slices, split_rows
from .quantizers import quantize, steps_of, stored_scales

FINE = "Q8_0"
_BLOCK = 32
_LARGEST_CODE = 127
_LARGEST_NEW_CODE = 123  # leaves room, so that the next change keeps the scale
_SAMPLE = 1 << 15  # weights
_SEED = 0x5EED_C0DE  # not one that a user may have drawn the weights from


def changed(
    matrix: PackedMatrix, change_of: Callable[[slice, Tensor], Tensor], turn: int = 0
) -> PackedMatrix:
    """The matrix plus `change_of(rows, their values)`, in Q8_0.

    `turn` chooses the codes that move. With the same one, the opposite change gives the values
    back, but for the few blocks that needed a new scale.
    """
    generator, blocks = torch.Generator().manual_seed(_SEED + turn), []
    for part in row_slices(matrix.out_features, matrix.in_features):
        rows = torch.arange(part.start, part.stop, device=matrix.data.device)
        old = dense_rows(matrix, rows)
        old, change = (x.unflatten(1, (-1, _BLOCK)) for x in (old, change_of(part, old)))
        chances = torch.rand(old.shape, generator=generator, device="cpu").to(old.device)
        blocks.append(_blocks(old, change, _grid(matrix, rows), chances))
    return pack(torch.cat(blocks), FINE)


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
        drawn = (old / scales).round() + steps.sign() * (steps.abs() + chances).floor()
        is_small = steps.square().mean(-1, keepdim=True) < 0.25  # others survive plain rounding
        return torch.where(is_small & (new != 0), drawn, (new / scales).round())

    kept = (grid / (_LARGEST_NEW_CODE * grid / largest).floor().clamp(min=1)).half()
    fits = (codes_for(kept.float()).abs() <= _LARGEST_CODE).all(-1, keepdim=True) & kept.isfinite()
    scales = torch.where(fits, kept, stored_scales(largest / _LARGEST_NEW_CODE, new))
    codes = codes_for(scales.float()).nan_to_num(0).clamp(-_LARGEST_CODE, _LARGEST_CODE)
    parts = scales.view(torch.uint8), codes.to(torch.int8).view(torch.uint8)
    return torch.cat(parts, -1).flatten(1)


def rounded(weight: Tensor, format: str, is_changed: bool) -> PackedMatrix:
    """`weight` in `format`, or in Q8_0 if it `is_changed`."""
    nearest = pack(quantize(weight, format), format)
    if not is_changed:
        return nearest
    return changed(nearest, lambda rows, old: weight.detach()[rows].float() - old)


def is_slightly_changed(weight: Tensor, format: str) -> bool:
    """Whether `[..., K]` weights crowd beside the format's levels, as no others do.

    They were then in that format once, and rounding them would undo what has changed since.
    """
    if weight.is_meta or weight.numel() == 0 or weight.size(-1) % _BLOCK:
        return False
    pull, count = 0.0, 0
    for rows in weight.detach().flatten(0, -2).split(max(_SAMPLE // weight.size(-1), 1)):
        values = rows.float().unflatten(1, (-1, _BLOCK))
        steps = steps_of(values, format).abs()
        blur = 2**-7 if torch.equal(values, values.bfloat16().float()) else 2**-10
        # Any weights crowd around zero, and a block's largest is on a level by definition.
        counts = (steps > 0.5) & (steps < 7.5) & ((steps - steps.round()).abs() > blur * steps)
        pull += ((2 * torch.pi * steps).cos() * counts).nansum().item()
        count += int(counts.sum())
        if count >= _SAMPLE // 2 or (count >= _SAMPLE // 16 and pull < 0.02 * count):
            break
    return pull > 0.02 * count + 3.5 * count**0.5  # the second is five standard deviations
