"""Finds weights that were in a format before a small change, such as a merged adapter's.

They crowd beside the format's levels, as no others do, and rounding them would undo the change.
"""

import torch
from torch import Tensor

from . import r8
from .formats import R8, describe
from .functions import dequantize
from .quantizers import quantize

_BLOCK, _LEAST_SPAN = 32, 16
_SAMPLE = 1 << 15  # weights
_SEED = 0x5EED_D1CE  # not one that a user may have drawn the weights from
_PEAK_STEPS = {"Q8_0": 127, "Q4_0": 8}  # the formats whose scales follow from a block's peak


def is_slightly_changed(weight: Tensor, format: str) -> bool:
    """For an `[N, K]` matrix."""
    if weight.is_meta or weight.numel() == 0 or weight.size(-1) % describe(format).block_weights:
        return False
    has_known_steps = format == R8 or format in _PEAK_STEPS
    return (_is_near_levels if has_known_steps else _rounds_too_well)(weight.detach(), format)


def _is_near_levels(weight: Tensor, format: str) -> bool:
    factors = r8.factors_for(r8.column_ratios(weight)) if format == R8 else None
    pull, count = 0.0, 0
    for rows in weight.split(max(_SAMPLE // weight.size(-1), 1)):
        if factors is None:
            values = rows.float().unflatten(1, (-1, _BLOCK))
            steps = values.abs() / values.abs().amax(-1, keepdim=True) * _PEAK_STEPS[format]
        else:
            values = r8.rotate_weights(rows, factors)
            steps = (values / r8.scales_for(values)).abs()
        blur = 2**-7 if torch.equal(values, values.bfloat16().float()) else 2**-10
        # Any weights crowd around zero, and a block's largest is on a level by definition.
        counts = (steps > 0.5) & (steps < 7.5) & ((steps - steps.round()).abs() > blur * steps)
        pull += ((2 * torch.pi * steps).cos() * counts).nansum().item()
        count += int(counts.sum())
        if count >= _SAMPLE // 2 or (count >= _SAMPLE // 16 and pull < 0.02 * count):
            break
    return pull > 0.02 * count + 3.5 * count**0.5  # the second is five standard deviations


def _rounds_too_well(weight: Tensor, format: str) -> bool:
    """A search for scales brings any weights nearer to the levels, so these face a control.

    That is the same weights, shaken by about a step. A small sample clears most matrices.
    """
    for size, margin in ((_SAMPLE // 8, 0), (_SAMPLE, 5)):  # in standard deviations
        values = weight[:: max(weight.numel() // size, 1)].cpu().float()
        steps = _steps(values, format, _BLOCK)
        counts = values.abs() > steps / 2  # Any weights crowd around zero.
        generator = torch.Generator().manual_seed(_SEED)
        shakes = torch.empty_like(values).uniform_(-0.6, 0.6, generator=generator) * steps * counts
        control = (values + shakes).clamp(values.min(), values.max())
        own, usual = (_misses(x, format)[counts].nansum().item() for x in (values, control))
        deviation = 1.3 / max(int(counts.sum()), 1) ** 0.5
        if own >= (0.98 - margin * deviation) * usual:
            return False
    # Weights that have not changed are equal, or else a whole step apart.
    gaps = values.unflatten(1, (-1, _LEAST_SPAN)).sort().values.diff()
    steps = _steps(values, format, _LEAST_SPAN)[:, ::_LEAST_SPAN, None]
    return bool(((gaps > 0) & (gaps < steps / 4)).any())


def _steps(values: Tensor, format: str, span: int) -> Tensor:
    """About the distance between levels, for each value."""
    low, high = values.unflatten(1, (-1, span)).aminmax(dim=-1)
    return ((high - low) / (len(describe(format).levels) - 1)).repeat_interleave(span, 1)


def _misses(values: Tensor, format: str) -> Tensor:
    errors = dequantize(quantize(values, format), format) - values
    return (errors / _steps(values, format, _BLOCK)).square().clamp(max=1)
