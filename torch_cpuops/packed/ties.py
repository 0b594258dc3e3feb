"""Layers that hold the same matrix, as a head and an embedding may."""

import torch
from torch import nn

from .embedding import PackedEmbedding
from .module import WeightedModule
from .weight import PackedTensor


def are_equal(a: object, b: object) -> bool:
    """Whether both are packed weights with the same values, whatever their dtypes."""
    if not (isinstance(a, PackedTensor) and isinstance(b, PackedTensor)):
        return False
    ours, theirs = a.contents, b.contents
    if (ours.block_size, ours.column_grid) != (theirs.block_size, theirs.column_grid):
        return False
    return all(
        x is y or (x is not None and y is not None and not x.is_meta and torch.equal(x, y))
        for x, y in ((ours.data, theirs.data), (ours.signs, theirs.signs))
    )


def tie_shared_matrices(model: nn.Module) -> None:
    """Gives layers that share a matrix one `weight`, which is how other libraries see a tie."""
    layers = [module for module in model.modules() if isinstance(module, WeightedModule)]
    first: dict[int, PackedTensor] = {}
    # An embedding's comes first, since its dtype is that of its results.
    for layer in sorted(layers, key=lambda layer: not isinstance(layer, PackedEmbedding)):
        weight = first.setdefault(id(layer.packed_data), layer.weight)
        fits = not isinstance(layer, PackedEmbedding) or weight.dtype == layer.weight.dtype
        if fits and are_equal(weight, layer.weight):
            layer.weight = weight
