"""Runs somebody's own product with a packed weight on the packed matrix, without expanding it.

`F.linear`, `@` and `einsum` all come down to the few ops here. Activations stay floats, so that the
weight acts as the dense one. Autograd lies above, and its own products come here too.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.dispatch import uses_kernel
from .._core.library import ops
from . import functions
from .contents import transpose_runs

aten = torch.ops.aten

_WITH_ADDEND = (aten.addmm.default, aten.addmv.default, aten.baddbmm.default)
PRODUCTS = frozenset((aten.mm.default, aten.mv.default, aten.bmm.default, *_WITH_ADDEND))


def product(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], packed: type) -> Tensor | None:
    """None unless one factor is a whole `packed` weight or its transpose, and all else fits."""
    *addends, a, b = args
    weight: Any
    weight, x = (b, a) if isinstance(b, packed) else (a, b)
    tensors = (*addends, x)
    if any(isinstance(each, packed) or each.dtype != weight.dtype for each in tensors):
        return None
    if not (_factors_fit(op, a, b) and uses_kernel(weight, *tensors)):
        return None
    if (is_transposed := _orientation(weight)) is None:
        return None
    if weight is b:
        result = _times(x, weight, is_transposed)
    elif x.dim() == 1:
        result = _times(x, weight, not is_transposed)
    else:
        result = _times(x.mT.contiguous(), weight, not is_transposed)
        result = None if result is None else result.mT.contiguous()
    if result is None or not addends:
        return result
    alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
    result = result if alpha == 1 else result.mul_(alpha)
    return result if beta == 0 else result.add_(addends[0], alpha=beta)


def _factors_fit(op: Any, a: Tensor, b: Tensor) -> bool:
    """If not, torch's own op raises its own error."""
    if not a.layout is b.layout is torch.strided:
        return False
    if op in (aten.mv.default, aten.addmv.default):
        return (a.dim(), b.dim()) == (2, 1) and a.shape[1] == b.shape[0]
    rank = 3 if op in (aten.bmm.default, aten.baddbmm.default) else 2
    is_alike = a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2]
    return is_alike and a.shape[-1] == b.shape[-2]


def _orientation(view: Any) -> bool | None:
    """Whether it is the transpose of the whole matrix, or that itself. A batch may repeat it."""
    matrix = view.matrix
    rows, columns = matrix.out_features, matrix.in_features
    if view.dim() < 2 or matrix.data.dim() != 1 or math.prod(view.contents.shape) != rows * columns:
        return None
    if view.storage_offset() or (view.dim() == 3 and view.shape[0] != 1 and view.stride(0)):
        return None
    layout = tuple(view.shape[-2:]), view.stride()[-2:]
    orientations = {((rows, columns), (columns, 1)): False, ((columns, rows), (1, columns)): True}
    return orientations.get(layout)


def _times(x: Tensor, weight: Any, is_transposed: bool) -> Tensor | None:
    """`x @ matrix.T` if it `is_transposed`, else `x @ matrix`."""
    rotation, grid = (weight.signs, weight.contents.block_size), weight.contents.column_grid
    if is_transposed:
        x = transpose_runs(x, grid) if grid else x
        return functions.linear(x, weight.matrix, None, "float", *rotation)
    if torch.compiler.is_exporting():  # A backward op has no gradient and no ONNX form.
        return None
    result, _ = ops.packed_linear_backward.default(x, *weight.matrix, None, *rotation)
    return transpose_runs(result, grid[::-1]) if grid else result
