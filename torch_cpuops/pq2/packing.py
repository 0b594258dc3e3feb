"""A PQ2_0 matrix in the kernels' layout."""

from typing import NamedTuple

from torch import Tensor

from ..packed import TERNARY, PackedMatrix, check_blocks
from ..packed import pack as pack_matrix
from ..packed import unpack as unpack_matrix


class PackedWeight(NamedTuple):
    """A matrix as `pq2_gemm` takes it. `data` starts with its layout version and its shape."""

    data: Tensor
    out_features: int

    @property
    def in_features(self) -> int:
        return as_matrix(self).in_features


def as_matrix(packed: PackedWeight) -> PackedMatrix:
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed must be a PackedWeight from pq2.pack, got {type(packed).__name__}")
    return PackedMatrix(packed.data, TERNARY, packed.out_features)


def pack(blocks: Tensor) -> PackedWeight:
    """Rearrange PQ2_0 blocks for the kernels, on the blocks' device."""
    check_blocks(blocks, TERNARY)
    data, _, out_features = pack_matrix(blocks, TERNARY)
    return PackedWeight(data, out_features)


def unpack(packed: PackedWeight) -> Tensor:
    """The blocks that `packed` was made from."""
    return unpack_matrix(as_matrix(packed))
