"""Layers that hold the same matrix, as a head and an embedding may."""

from typing import Any

import torch
from torch import nn

from .kinds import kind_of_packed
from .module import PackedModule
from .weight import PackedTensor


def are_equal(a: object, b: object) -> bool:
    """Whether both are packed weights with the same values, whatever their dtypes."""
    if not (isinstance(a, PackedTensor) and isinstance(b, PackedTensor)):
        return False
    ours, theirs = a.contents, b.contents
    if len({(c.block_size, c.column_grid, c.kernel_size) for c in (ours, theirs)}) > 1:
        return False
    return all(
        x is y or (x is not None and y is not None and not x.is_meta and torch.equal(x, y))
        for x, y in ((ours.data, theirs.data), (ours.signs, theirs.signs))
    )


def tie_shared_matrices(model: nn.Module) -> None:
    """Gives layers that share a matrix one weight, which is how other libraries see a tie."""
    layers = [module for module in model.modules() if isinstance(module, PackedModule)]
    first: dict[Any, PackedTensor] = {}
    # A table's comes first, since its dtype is that of its results.
    for layer in sorted(layers, key=lambda layer: not _is_table(layer)):
        for name, own in layer.packed_weights.items():
            weight = first.setdefault((id(own.packed_data), own.shape), own)
            fits = not _is_table(layer) or weight.dtype == own.dtype
            if weight is not own and fits and are_equal(weight, own):
                setattr(layer, name, weight)


def _is_table(layer: PackedModule) -> bool:
    kind = kind_of_packed(layer)
    return kind is not None and kind.is_table
