"""The packed layers with their format fixed, so that their constructors take none."""

import torch
from torch import Tensor, nn

from ..packed import (
    TERNARY,
    EmbeddingKind,
    LinearKind,
    PackedEmbedding,
    PackedLinear,
    PackedMatrix,
    PackedMLP,
    Rotation,
    WeightedModule,
    check_is_linear,
    register,
)
from .blocks import quantize
from .packing import PackedWeight, as_matrix, pack


class _Ternary(WeightedModule):
    """It is built ternary. A write or a state dict may give it another format, as any layer."""

    @property
    def packed(self) -> PackedWeight:
        """The matrix itself, not a copy."""
        data, format, outputs = self.matrix
        _check_ternary(format)
        return PackedWeight(data, outputs)

    def _hold_matrix(
        self, matrix: PackedMatrix, rotation: Rotation | None, dtype: torch.dtype | None
    ) -> None:
        super()._hold_matrix(matrix, rotation, dtype)
        _check_ternary(matrix.format)


def _check_ternary(format: str) -> None:
    if format != TERNARY:
        raise ValueError(f"matrix must hold {TERNARY}, got {format}")


class PQ2Linear(_Ternary, PackedLinear):
    """See `pq2_gemm`. The weights are frozen and start at zero."""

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
        """A layer that shares `packed`. `bias` is copied."""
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
        layer.weight.hold(layer.weight.contents, linear.weight.dtype)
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
        """A layer that shares `packed`."""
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


@register
class TernaryLinearKind(LinearKind):
    packed, format = PQ2Linear, TERNARY


@register
class TernaryEmbeddingKind(EmbeddingKind):
    packed, format = PQ2Embedding, TERNARY
