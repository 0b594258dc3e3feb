"""Rounds float weights into blocks: see Note [Scale search] in csrc/kernels/linear."""

import torch
from torch import Tensor

from .._core.checks import check_choice, check_float
from .._core.composite import register_fake
from .._core.dispatch import for_kernels
from .._core.library import ops
from . import r8
from .formats import R8, describe
from .matrix import check_stackable

WRITTEN = ("Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_0", "IQ4_NL")


def check_quantizable(format: str) -> None:
    check_choice("format", format, R8, *WRITTEN)


def quantize(weight: Tensor, format: str) -> Tensor:
    """An `[N, K]` matrix, or a stack of them, as uint8 blocks on the same device.

    `format` is `"R8"`, `"Q8_0"`, `"Q6_K"`, `"Q5_K"`, `"Q5_1"`, `"Q5_0"`, `"Q4_K"`, `"Q4_0"` or
    `"IQ4_NL"`.
    """
    check_quantizable(format)
    check_float("weight", weight)
    if weight.dim() == 3:
        check_stackable(format)
        if not weight.is_contiguous():  # Flattening it would make a dense copy.
            return torch.stack([quantize(expert, format) for expert in weight])
        return quantize(weight.flatten(0, 1), format).unflatten(0, weight.shape[:2])
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape [N, K], got {list(weight.shape)}")
    if format == R8:
        return r8.quantize(weight)
    return ops.packed_quantize(for_kernels(weight), format).to(weight.device)


@register_fake("cpuops::packed_quantize")
def _fake(weight: Tensor, format: str) -> Tensor:
    check_choice("format", format, *WRITTEN)
    return empty_blocks(weight, format).flatten(1)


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
