"""Which format a matrix gets, if any, when a whole model is packed."""

from functools import partial

import torch
from torch import Tensor, nn

from .conversion import Packer, Planner
from .crowding import is_slightly_changed
from .formats import R8, describe
from .matrix import PackedMatrix, pack_stack, unpack
from .mixtures import Mixture
from .quantizers import quantize
from .rounding import FINE, rounded

_NARROWEST = 16
TOO_NARROW = f"it is under {_NARROWEST} wide, so packing would gain nothing"


def planner_for(model: nn.Module, format: str) -> Planner:
    """`format` may be a mixture. The model's weights may be on the meta device."""
    mixture = Mixture.of(model, format)

    def plan(name: str, matrix: Tensor, is_table: bool) -> Packer:
        return plan_matrix(mixture.format_of(name, matrix.shape[-1]), matrix, is_table)

    return plan


def plan_matrix(format: str, matrix: Tensor, is_table: bool) -> Packer:
    """As a `Planner`, for one format. A matrix on the meta device is judged by its shape."""
    if format == R8:
        if min(matrix.shape[-2:]) < _NARROWEST:
            raise ValueError(TOO_NARROW)
        has_blocks = matrix.shape[-1] % describe(FINE).block_weights == 0
        # A lookup would have to undo the rotation of each row.
        if matrix.dim() == 3 or (is_table and has_blocks):
            format = FINE
    _check_holds(matrix.detach(), format)
    return partial(_packed, format=format)


def _check_holds(matrix: Tensor, format: str) -> None:
    """A format that holds the row with the largest weight holds them all."""
    if matrix.shape[-1] % (multiple := describe(format).block_weights):
        raise ValueError(f"{format} needs a multiple of {multiple} inputs, got {matrix.shape[-1]}")
    quantize(matrix.new_empty(0, matrix.shape[-1]), format)
    if matrix.numel() and not matrix.is_meta:
        sizes = matrix.amax(-1).maximum(-matrix.amin(-1))
        row = matrix[torch.unravel_index(sizes.argmax(), sizes.shape)]
        quantize(row[None], format)


def _packed(matrix: Tensor, format: str) -> PackedMatrix:
    if matrix.dim() == 2:
        return rounded(matrix, format, is_slightly_changed(matrix, format))
    if any(is_slightly_changed(expert, format) for expert in matrix):
        return pack_stack((unpack(rounded(e, format, True)) for e in matrix), len(matrix), FINE)
    return pack_stack((quantize(expert, format) for expert in matrix), len(matrix), format)
