"""Rounds float weights into blocks. Those of Q8_0 and Q4_0 have the bytes that llama.cpp gives."""

import torch
from torch import Tensor

from .._core.checks import check_choice, check_float
from . import r8
from .formats import R8, describe
from .matrix import check_stackable, row_slices

_SLICE_WEIGHTS = 1 << 18  # Rounding makes several copies of a slice.


def _inverse(scales: Tensor) -> Tensor:
    """Zero where it would overflow. Such a scale is zero in fp16."""
    return (1 / scales).nan_to_num(posinf=0, neginf=0)


def _q8_0_scales(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True) / values.new_full((1,), 127)


def _q8_0_codes(steps: Tensor) -> Tensor:
    whole = steps.trunc()
    halves_away_from_zero = whole + (2 * (steps - whole)).trunc()
    return halves_away_from_zero.to(torch.int8).view(torch.uint8)


def _q4_0_scales(values: Tensor) -> Tensor:
    """The largest weight takes the level -8, which has no opposite."""
    return values.gather(-1, values.abs().argmax(-1, keepdim=True)) / -8


def _q4_0_codes(steps: Tensor) -> Tensor:
    codes = (steps + 8.5).clamp(max=15).to(torch.uint8)
    return codes[..., :16] | codes[..., 16:] << 4


_QUANTIZERS = {"Q8_0": (_q8_0_scales, _q8_0_codes), "Q4_0": (_q4_0_scales, _q4_0_codes)}


def steps_of(values: Tensor, format: str) -> Tensor:
    """Blocks of float32 values in units of their scales, not yet rounded."""
    scales_of, _ = _QUANTIZERS[format]
    return values * _inverse(scales_of(values))


def check_quantizable(format: str) -> None:
    check_choice("format", format, R8, *_QUANTIZERS)


def quantize(weight: Tensor, format: str) -> Tensor:
    """An `[N, K]` matrix, or a stack of them, as uint8 blocks of `"R8"`, `"Q8_0"` or `"Q4_0"`."""
    if isinstance(weight, Tensor) and weight.dim() == 3:
        check_stackable(format)
        return quantize(weight.flatten(0, 1), format).unflatten(0, weight.shape[:2])
    check_quantizable(format)
    if format == R8:
        check_float("weight", weight)
        if weight.dim() != 2:
            raise ValueError(f"weight must have shape [N, K], got {list(weight.shape)}")
        return r8.quantize(weight)
    blocks = empty_blocks(weight, format)
    if weight.is_meta or weight.numel() == 0:
        return blocks.flatten(1)
    scales_of, codes_of = _QUANTIZERS[format]
    for part in row_slices(len(weight), weight.shape[1], _SLICE_WEIGHTS):
        values = weight.detach()[part].float().unflatten(1, (blocks.shape[1], -1))
        scales = scales_of(values)
        blocks[part, :, 2:] = codes_of(values * _inverse(scales))
        blocks[part, :, :2] = stored_scales(scales, values).view(torch.uint8)
    return blocks.flatten(1)


def empty_blocks(weight: Tensor, format: str) -> Tensor:
    """Room for `weight`, as `[N, blocks of a row, bytes of a block]`."""
    row = describe(format)
    check_float("weight", weight)
    if weight.dim() != 2 or weight.shape[1] % row.block_weights:
        raise ValueError(
            f"weight must have shape [N, K] with K a multiple of {row.block_weights}, "
            f"got {list(weight.shape)}"
        )
    count = weight.shape[1] // row.block_weights
    return weight.new_empty(weight.shape[0], count, row.block_bytes, dtype=torch.uint8)


def stored_scales(scales: Tensor, values: Tensor) -> Tensor:
    stored = scales.half()
    if not stored.isfinite().all():
        raise ValueError(
            "weight must be finite, with scales that fit fp16 (at most 65504), "
            f"got a value of {values.abs().max().item():g}"
        )
    return stored
