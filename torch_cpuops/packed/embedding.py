"""A drop-in `nn.Embedding` with ternary rows."""

import torch
from torch import Tensor

from .._checks import check_integer, check_tensor
from .._composite import register_fake
from .._dispatch import call, runs_native
from .._library import ops
from .module import PackedModule, zero_matrix
from .packing import PackedWeight, check_size, dense_rows, pack
from .rotation import Rotation, hadamard

_embedding = ops.pq2_embedding.default


class PQ2Embedding(PackedModule):
    """Looks rows up in a packed matrix, undoing its `rotation`. `dtype` is the result's."""

    dtype_carrier: Tensor

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rotation: Rotation | None = None,
    ) -> None:
        super().__init__(zero_matrix(num_embeddings, embedding_dim, device), rotation)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        # Empty: it is here for `.to(dtype)` to act on.
        carrier = torch.empty(0, device=device, dtype=dtype)
        self.register_buffer("dtype_carrier", carrier, persistent=False)

    @classmethod
    def from_packed(
        cls,
        packed: PackedWeight,
        dtype: torch.dtype | None = None,
        *,
        rotation: Rotation | None = None,
    ) -> "PQ2Embedding":
        """A layer that shares `packed`, as an embedding tied to a head does."""
        layer = cls(0, 0, device="meta")
        layer._hold(packed, rotation)
        layer.num_embeddings, layer.embedding_dim = packed.out_features, packed.in_features
        layer.dtype_carrier = torch.empty(0, device=packed.data.device, dtype=dtype)
        return layer

    @classmethod
    def from_blocks(
        cls, blocks: Tensor, dtype: torch.dtype | None = None, *, rotation: Rotation | None = None
    ) -> "PQ2Embedding":
        """A layer from PQ2_0 blocks."""
        return cls.from_packed(pack(blocks), dtype, rotation=rotation)

    def _load_blocks(self, blocks: Tensor, assign: bool) -> None:
        super()._load_blocks(blocks, assign)
        self.dtype_carrier = torch.empty_like(self.dtype_carrier, device=self.packed_data.device)

    def forward_cpu(self, indices: Tensor) -> Tensor:
        carrier, count = self.dtype_carrier, self.num_embeddings
        check_tensor("indices", indices, beside=carrier)
        if runs_native(carrier):
            options = (carrier.dtype, self.signs, self.block_size)
            return call(_embedding, indices, self.packed_data, count, *options)

        check_integer("indices", indices)
        # The padding rows of the packed matrix must not be reachable, nor may indices wrap around.
        row_numbers = torch.arange(count, device=indices.device)
        rows = dense_rows(self.packed, row_numbers.index_select(0, indices.flatten()))
        if self.signs is not None:
            rows = hadamard(rows, self.block_size) * self.signs
        return rows.reshape(*indices.shape, self.embedding_dim).to(carrier.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


@register_fake("cpuops::pq2_embedding")
def _fake(
    indices: Tensor, data: Tensor, num_embeddings: int, dtype: torch.dtype, *_: object
) -> Tensor:
    packed = PackedWeight(data, num_embeddings)
    check_size(packed, beside=indices)
    return data.new_empty((*indices.shape, packed.in_features), dtype=dtype)
