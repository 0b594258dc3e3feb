"""A drop-in `nn.Embedding` with packed rows."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from .._core.checks import check_tensor
from . import functions
from .formats import TERNARY
from .matrix import PackedMatrix, pack
from .module import zero_matrix
from .rotation import Rotation
from .weight import WeightedModule

Self = TypeVar("Self", bound="PackedEmbedding")


class PackedEmbedding(WeightedModule, nn.Embedding):
    """Looks rows up in a packed matrix, undoing its `rotation`. `dtype` is the result's."""

    dtype_carrier: Tensor
    padding_idx: int | None = None  # only for models that read it: no row has a gradient
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False  # peft reads these

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "Q8_0",
        rotation: Rotation | None = None,
    ) -> None:
        super().__init__(zero_matrix(num_embeddings, embedding_dim, format, device), rotation)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        # Empty: it is here for `.to(dtype)` to act on.
        carrier = torch.empty(0, device=device, dtype=dtype)
        self.register_buffer("dtype_carrier", carrier, persistent=False)

    @classmethod
    def from_matrix(
        cls: type[Self],
        matrix: PackedMatrix,
        dtype: torch.dtype | None = None,
        *,
        rotation: Rotation | None = None,
    ) -> Self:
        """A layer that shares `matrix`, as an embedding tied to a head does."""
        layer = cls(0, 0, device="meta")
        layer._hold(matrix, rotation)
        layer.num_embeddings, layer.embedding_dim = matrix.out_features, matrix.in_features
        layer.dtype_carrier = torch.empty(0, device=matrix.data.device, dtype=dtype)
        return layer

    @classmethod
    def from_blocks(
        cls: type[Self],
        blocks: Tensor,
        format: str,
        dtype: torch.dtype | None = None,
        *,
        rotation: Rotation | None = None,
    ) -> Self:
        """A layer from GGUF's blocks."""
        return cls.from_matrix(pack(blocks, format), dtype, rotation=rotation)

    def _weight_dtype(self) -> torch.dtype:
        return self.dtype_carrier.dtype

    def _load_blocks(self, blocks: Tensor, assign: bool) -> None:
        super()._load_blocks(blocks, assign)
        self.dtype_carrier = torch.empty_like(self.dtype_carrier, device=self.packed_data.device)

    def forward_cpu(self, indices: Tensor) -> Tensor:
        carrier = self.dtype_carrier
        check_tensor("indices", indices, beside=carrier)
        return functions.embedding(indices, self.matrix, carrier, self.signs, self.block_size)

    def extra_repr(self) -> str:
        format = "" if self.format == TERNARY else f", format={self.format!r}"
        return f"{self.num_embeddings}, {self.embedding_dim}{format}"
