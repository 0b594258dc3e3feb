"""What the packed forms of torch's layers with several matrices share."""

import torch.nn.functional as F
from torch import Tensor

from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record
from .._core.library import ops
from . import functions
from .matrix import PackedMatrix
from .module import PackedModule
from .weight import PackedTensor

_outputs = ops.packed_outputs.default


def packed_outputs(
    x: Tensor, matrix: PackedMatrix, first: int, last: int, bias: Tensor | None, activations: str
) -> Tensor:
    """`packed_linear(x, matrix, bias)[..., first:last]`, without the other outputs' work."""
    if uses_kernel(x, bias) and matrix.data.is_cpu:
        return call(_outputs, x, *matrix, first, last, bias, activations)
    if is_traced(x, bias):
        return record(packed_outputs, x, matrix, first, last, bias, activations)
    return functions.linear(x, matrix, bias, activations, None, 0)[..., first:last].contiguous()


class MatricesModule(PackedModule):
    """`quantize` makes these from dense layers, whose other attributes they keep."""

    settings = ("activations",)
    activations = "int8"

    def _plain_matrix(self, name: str) -> PackedMatrix | None:
        """None for a weight that has a rotation, or that a dense one has been swapped in for."""
        weight = self._parameters.get(name)
        is_plain = isinstance(weight, PackedTensor) and weight.signs is None
        return weight.matrix if is_plain else None  # type: ignore[union-attr]

    def _product(self, name: str, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = self._parameters.get(name)
        if not isinstance(weight, PackedTensor):
            return F.linear(x, getattr(self, name), bias)
        options = self.activations, weight.signs, weight.contents.block_size
        return functions.linear(x, weight.matrix, bias, *options)

    def _tensor(self, name: str) -> Tensor | None:
        """`getattr`, which takes a microsecond more for a parameter."""
        return self._parameters[name] if name in self._parameters else getattr(self, name, None)

    def extra_repr(self) -> str:
        formats = dict.fromkeys(weight.contents.format for weight in self.packed_weights.values())
        packing = f"format={'+'.join(formats)!r}, activations={self.activations!r}"
        return ", ".join(filter(None, (super().extra_repr(), packing)))
