"""PQ2_0 blocks, byte for byte as GGUF stores them.

A block is 128 weights in 34 bytes: an fp16 scale `d`, then a 2-bit code for each weight, four to a
byte from the low bits up. A weight is `(code - 1) * d`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._checks import check_dtype, check_float, dtype_name
from .._composite import widen

BLOCK = 128
BLOCK_BYTES = 34

_SLICE_WEIGHTS = 1 << 21


def row_slices(rows: int, columns: int) -> Iterator[slice]:
    """Cut a matrix into slices that are small enough to expand. There is always at least one."""
    step = max(_SLICE_WEIGHTS // max(columns, 1) // 64, 1) * 64
    for first in range(0, max(rows, 1), step):
        yield slice(first, min(first + step, rows))


def check_blocks(blocks: Tensor) -> None:
    check_dtype("blocks", blocks, torch.uint8)
    if blocks.dim() != 2 or blocks.shape[1] % BLOCK_BYTES:
        raise ValueError(f"blocks must have shape [N, K / 128 * 34], got {list(blocks.shape)}")


def quantize(weight: Tensor, *, lossy: bool = False) -> Tensor:
    """Turn a ternary `[N, K]` matrix into uint8 blocks, `[N, K / 128 * 34]`.

    A matrix that the format cannot hold, beyond the rounding of each scale to fp16, is refused
    unless `lossy`: it packs models that were trained ternary and ruins ordinary ones.
    """
    check_float("weight", weight)
    if weight.dim() != 2 or weight.shape[1] % BLOCK:
        raise ValueError(
            f"weight must have shape [N, K] with K a multiple of 128, got {list(weight.shape)}"
        )
    rows, count = weight.shape[0], weight.shape[1] // BLOCK
    blocks = weight.new_empty(rows, count, BLOCK_BYTES, dtype=torch.uint8)
    if weight.is_meta or weight.numel() == 0:
        return blocks.flatten(1)

    for part in row_slices(*weight.shape):
        values = weight.detach()[part].float().unflatten(1, (count, BLOCK))
        scales, steps, held = _fit(values)
        stored = scales.half()
        if not stored.isfinite().all():
            raise ValueError(
                "weight must be finite, with scales that fit fp16 (at most 65504), "
                f"got a value of {values.abs().max().item():g}"
            )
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
    check_blocks(blocks)
    if not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point dtype, got {dtype_name(dtype)}")
    rows, count = blocks.shape[0], blocks.shape[1] // BLOCK_BYTES
    weight = blocks.new_empty(rows, count, BLOCK, dtype=dtype)
    for part in row_slices(rows, count * BLOCK):
        piece = blocks[part].unflatten(1, (count, BLOCK_BYTES))
        codes = torch.stack([piece[..., 2:] >> 2 * i & 3 for i in range(4)], dim=-1).flatten(2)
        weight[part] = (codes.float() - 1) * read_scales(piece[..., :2])
    return weight.flatten(1)


def read_scales(pairs: Tensor) -> Tensor:
    """Float32 `[..., 1]` from little-endian fp16 bytes `[..., 2]`, at any alignment."""
    bits = pairs[..., :1].to(torch.int16) | pairs[..., 1:].to(torch.int16) << 8
    return widen(bits.view(torch.float16))
