"""The product with a PQ2_0 matrix."""

from torch import Tensor

from .._core.dispatch import call, uses_kernel
from .._core.library import ops
from ..packed import Rotation, packed_linear, rotation_arguments
from .packing import PackedWeight, as_matrix

_gemm = ops.pq2_gemm.default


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
    matrix = as_matrix(packed)
    if not (uses_kernel(x, bias) and matrix.data.is_cpu):
        return packed_linear(x, matrix, bias, activations=activations, rotation=rotation)
    if bias is None and rotation is None and activations == "int8":
        return call(_gemm, x, *packed)  # torch fills in defaults faster than it parses them
    return call(_gemm, x, *packed, bias, activations, *rotation_arguments(rotation))
