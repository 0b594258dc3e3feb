"""PQ2_0 blocks, byte for byte as GGUF stores them.

A block is 128 weights in 34 bytes: an fp16 scale `d`, then a 2-bit code for each weight, four to a
byte from the low bits up. A weight is `(code - 1) * d`.
"""

import torch
from torch import Tensor

from ..packed import TERNARY, check_blocks, empty_blocks, row_slices, stored_scales
from ..packed import dequantize as dequantize_blocks

BLOCK = 128
BLOCK_BYTES = 34


def quantize(weight: Tensor, *, lossy: bool = False) -> Tensor:
    """Turn a ternary `[N, K]` matrix into uint8 blocks, `[N, K / 128 * 34]`.

    A matrix that the format cannot hold, beyond the rounding of each scale to fp16, is refused
    unless `lossy`: it packs models that were trained ternary and ruins ordinary ones.
    """
    blocks = empty_blocks(weight, TERNARY)
    if weight.is_meta or weight.numel() == 0:
        return blocks.flatten(1)

    for part in row_slices(*weight.shape):
        values = weight.detach()[part].float().unflatten(1, (-1, BLOCK))
        scales, steps, held = _fit(values)
        stored = stored_scales(scales, values)
        # Rounding a scale is accepted; losing most of it to fp16's underflow is not.
        held &= (stored - scales).abs() <= scales.abs() / 16
        if not (lossy or held.all()):
            raise ValueError(_refusal(values, steps * stored, held, part))
        blocks[part, :, :2] = stored.view(torch.uint8)
        codes = (steps + 1).to(torch.uint8)
        blocks[part, :, 2:] = sum(codes[..., i::4] << 2 * i for i in range(4))
    return blocks.flatten(1)


def _fit(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's scale, its weights in multiples of that, and whether they are exactly so."""
    scales = values.abs().amax(-1, keepdim=True)
    ratios = values * torch.where(scales > 0, 1 / scales, 0)
    steps = torch.where(ratios.abs() >= 0.5, ratios.sign(), 0)
    held = (steps * scales == values).all(-1, keepdim=True) & scales.half().isfinite()
    if held.all():
        return scales, steps, held

    # A block that uses code 3 has +2d as its largest value.
    half = values.gather(-1, values.abs().argmax(-1, keepdim=True)) / 2
    fine_steps = (values / half).round().clamp(-1, 2)
    fine = ~held & (fine_steps * half == values).all(-1, keepdim=True)
    return torch.where(fine, half, scales), torch.where(fine, fine_steps, steps), held | fine


def _refusal(values: Tensor, rounded: Tensor, held: Tensor, rows: slice) -> str:
    row, block, _ = (~held).nonzero()[0].tolist()
    error = ((rounded - values).double().norm() / values.double().norm()).item()
    return (
        f"weight is not ternary at row {rows.start + row}, columns {block * BLOCK} to "
        f"{block * BLOCK + BLOCK - 1}: PQ2_0 would change rows {rows.start} to {rows.stop - 1} by "
        f"{100 * error:.3g}% (relative L2). Pass lossy=True to accept that"
    )


def dequantize(blocks: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The `[N, K]` matrix that `blocks` hold."""
    check_blocks(blocks, TERNARY)
    return dequantize_blocks(blocks, TERNARY, dtype)
