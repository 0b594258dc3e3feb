"""A drop-in `nn.Embedding` with packed rows."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import check_tensor
from .kinds import Kind, register
from .matrix import PackedMatrix, pack
from .module import WeightedModule, zero_matrix
from .rotation import Rotation
from .weight import PackedTensor

Self = TypeVar("Self", bound="PackedEmbedding")


class PackedEmbedding(WeightedModule, nn.Embedding):
    """Looks rows up in a packed matrix, undoing its `rotation`. `dtype` is the result's."""

    settings = ("padding_idx",)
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
        super().__init__()
        matrix = zero_matrix(num_embeddings, embedding_dim, format, device)
        self._hold_matrix(matrix, rotation, dtype)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim

    @classmethod
    def from_matrix(
        cls: type[Self],
        matrix: PackedMatrix,
        dtype: torch.dtype | None = None,
        *,
        rotation: Rotation | None = None,
    ) -> Self:
        """A layer that shares `matrix`."""
        layer = cls(0, 0, device="meta")
        layer._hold_matrix(matrix, rotation, dtype)
        layer.num_embeddings, layer.embedding_dim = matrix.out_features, matrix.in_features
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

    def forward_cpu(self, indices: Tensor) -> Tensor:
        weight = self.weight
        if not isinstance(weight, PackedTensor):  # swapped in, as by `torch.func`
            return F.embedding(indices, weight, self.padding_idx)
        check_tensor("indices", indices, beside=weight.packed_data)
        return self._look_up(indices)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}{self._packing_repr()}"


@register
class EmbeddingKind(Kind):
    dense: Any = nn.Embedding
    packed: Any = PackedEmbedding
    is_table = True

    def examine(self, layer: Any) -> dict[str, Any]:
        if layer.max_norm is not None:
            raise ValueError("it has a max_norm, which rewrites its rows")
        return super().examine(layer)

    def restore(self, layer: Any) -> nn.Module | None:
        dense = super().restore(layer)
        for name in ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"):
            setattr(dense, name, getattr(layer, name))  # which may be those of its class
        return dense
