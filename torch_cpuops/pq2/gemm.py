"""The product with a PQ2_0 matrix."""

from torch import Tensor

from ..packed import Rotation, packed_linear
from .packing import PackedWeight, as_matrix


def pq2_gemm(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None = None,
    *,
    activations: str = "int8",
    rotation: Rotation | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for `x` of shape `[..., K]`, rotated first if `rotation` is given.

    `activations="int8"` rounds each run of 32 inputs to int8 with its own scale, and gradients pass
    straight through that. `"float"` is slower and matches the dense product to rounding.
    """
    return packed_linear(x, as_matrix(packed), bias, activations=activations, rotation=rotation)
