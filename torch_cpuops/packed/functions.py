"""The packed products as functions."""

import torch
from torch import Tensor

from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import composite
from .formats import R8
from .matrix import PackedMatrix, check_blocks, check_is_packed, check_stackable, pack, row_slices
from .rotation import Rotation, rotation_arguments

_linear, _embedding = ops.packed_linear.default, ops.packed_embedding.default


def packed_linear(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None = None,
    *,
    activations: str = "int8",
    rotation: Rotation | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for `x` of shape `[..., K]`, rotated first if `rotation` is given.

    `activations="int8"` rounds the inputs to int8, with a scale for each run of 32, or in R8 for
    each rotated row. Gradients pass straight through that. `"float"` is slower and matches the
    dense product to rounding.
    """
    if type(matrix) is not PackedMatrix:
        check_is_packed(matrix)
    signs, block_size = (None, 0) if rotation is None else rotation_arguments(rotation)
    return linear(x, matrix, bias, activations, signs, block_size)


def linear(
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    activations: str,
    signs: Tensor | None,
    block_size: int,
) -> Tensor:
    """`packed_linear` with the rotation in its parts."""
    if uses_kernel(x, bias) and matrix.data.is_cpu:
        if bias is None and signs is None and activations == "int8":
            return call(_linear, x, *matrix)  # torch fills in defaults faster than it parses them
        return call(_linear, x, *matrix, bias, activations, signs, block_size)
    if is_traced(x, bias):
        return record(linear, x, matrix, bias, activations, signs, block_size)
    return composite.linear(x, matrix, bias, activations, signs, block_size)


def embedding(
    indices: Tensor, matrix: PackedMatrix, like: Tensor, signs: Tensor | None, block_size: int
) -> Tensor:
    """The rows at `indices`, unrotated, in the dtype of `like`."""
    if not uses_kernel(like):
        return composite.embedding(indices, matrix, like.dtype, signs, block_size)
    return call(_embedding, indices, *matrix, like.dtype, signs, block_size)


def dequantize(blocks: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """The `[N, K]` matrix that `blocks` hold, or the `[experts, N, K]` stack."""
    if isinstance(blocks, Tensor) and blocks.dim() == 3:
        check_stackable(format)
        return dequantize(blocks.flatten(0, 1), format, dtype).unflatten(0, blocks.shape[:2])
    rows, columns = check_blocks(blocks, format)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
    weight = blocks.new_empty(rows, columns, dtype=dtype)
    for part in row_slices(rows, columns):
        indices = torch.arange(part.stop - part.start, device=blocks.device)
        own = torch.cat([blocks[part], blocks[rows:]]) if format == R8 else blocks[part]
        weight[part] = embedding(indices, pack(own, format), weight, None, 0)
    return weight
