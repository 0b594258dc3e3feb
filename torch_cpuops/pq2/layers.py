"""The packed layers with their format fixed, so that their constructors take none."""

from typing import Any

import torch
from torch import Tensor, nn

from ..packed import (
    TERNARY,
    PackedEmbedding,
    PackedLinear,
    PackedMatrix,
    PackedMLP,
    PackedModule,
    Rotation,
    check_is_linear,
)
from .blocks import quantize
from .packing import PackedWeight, as_matrix, pack


class _Ternary(PackedModule):
    @property
    def packed(self) -> PackedWeight:
        """The matrix itself, not a copy."""
        return PackedWeight(self.packed_data, self._rows)

    def _hold(self, matrix: PackedMatrix, rotation: Rotation | None) -> None:
        super()._hold(matrix, rotation)
        if self.format != TERNARY:
            raise ValueError(f"matrix must hold {TERNARY}, got {self.format}")

    def _packing_call(self) -> tuple[Any, ...]:
        return pack, (self.blocks,)  # which is the one that programs allow in `safe_globals`


class PQ2Linear(_Ternary, PackedLinear):
    """See `pq2_gemm`. The weights are frozen and start at zero; `dtype` is the bias's."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            bias,
            device,
            dtype,
            format=TERNARY,
            activations=activations,
            rotation=rotation,
        )

    @classmethod
    def from_packed(
        cls,
        packed: PackedWeight,
        bias: Tensor | None = None,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> "PQ2Linear":
        """A layer that shares `packed`, as a head tied to an embedding does. `bias` is copied."""
        return cls.from_matrix(as_matrix(packed), bias, activations=activations, rotation=rotation)

    @classmethod
    def from_blocks(  # type: ignore[override]
        cls,
        blocks: Tensor,
        bias: Tensor | None = None,
        *,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> "PQ2Linear":
        """A layer from PQ2_0 blocks."""
        return cls.from_packed(pack(blocks), bias, activations=activations, rotation=rotation)

    @classmethod
    def from_linear(  # type: ignore[override]
        cls,
        linear: nn.Linear,
        *,
        lossy: bool = False,
        activations: str = "int8",
        rotation: Rotation | None = None,
    ) -> "PQ2Linear":
        """A layer from one whose weights are ternary; see `quantize`."""
        check_is_linear(linear)
        blocks = quantize(linear.weight, lossy=lossy)
        layer = cls.from_blocks(blocks, linear.bias, activations=activations, rotation=rotation)
        return layer.train(linear.training)


class PQ2Embedding(_Ternary, PackedEmbedding):
    """Looks rows up in a PQ2_0 matrix, undoing its `rotation`. `dtype` is the result's."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rotation: Rotation | None = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, device, dtype, format=TERNARY, rotation=rotation
        )

    @classmethod
    def from_packed(
        cls,
        packed: PackedWeight,
        dtype: torch.dtype | None = None,
        *,
        rotation: Rotation | None = None,
    ) -> "PQ2Embedding":
        """A layer that shares `packed`, as an embedding tied to a head does."""
        return cls.from_matrix(as_matrix(packed), dtype, rotation=rotation)

    @classmethod
    def from_blocks(  # type: ignore[override]
        cls, blocks: Tensor, dtype: torch.dtype | None = None, *, rotation: Rotation | None = None
    ) -> "PQ2Embedding":
        """A layer from PQ2_0 blocks."""
        return cls.from_packed(pack(blocks), dtype, rotation=rotation)


class PQ2MLP(PackedMLP):
    """A `PackedMLP` of three `PQ2Linear`."""

    _part_type = PQ2Linear
