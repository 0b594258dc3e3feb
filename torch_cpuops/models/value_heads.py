"""The two orders of a delta-net layer's value heads.

With `nk` key heads and `r` value heads to each, transformers lists the value heads as `[nk, r]`
("grouped") and GGUF as `[r, nk]` ("tiled").
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..packed import PackedLinear, PackedTensor, transpose_runs
from ..pq2 import PQ2Linear


class TileValueHeads(nn.Module):
    """Puts features in GGUF's order of heads, for a matrix whose columns cannot be reordered."""

    def __init__(self, key_heads: int, value_heads: int) -> None:
        super().__init__()
        self.key_heads = key_heads
        self.value_heads = value_heads

    def forward(self, x: Tensor) -> Tensor:
        return transpose_runs(x, _grid(self))

    def extra_repr(self) -> str:
        return f"key_heads={self.key_heads}, value_heads={self.value_heads}"


class TiledLinear(PackedLinear):
    """`Sequential(TileValueHeads, PackedLinear)` as one layer.

    Its input and its `weight` are in transformers' order, so an adapter on it fits the dense model.
    Its matrix is in GGUF's.
    """

    key_heads: int
    value_heads: int
    reorders_input = True

    def forward_cpu(self, x: Tensor) -> Tensor:
        is_packed = isinstance(self.weight, PackedTensor)  # A dense one is in the input's order.
        return super().forward_cpu(transpose_runs(x, _grid(self)) if is_packed else x)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        old = prefix + "1."  # in state dicts of the Sequential
        renamed = {
            prefix + key.removeprefix(old) if key.startswith(old) else key: value
            for key, value in state_dict.items()
        }
        super()._load_from_state_dict(renamed, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, key_heads={self.key_heads}, value_heads={self.value_heads}"


class TiledPQ2Linear(TiledLinear, PQ2Linear):
    """A `TiledLinear` of ternary weights."""


def tiled_linear(tiling: TileValueHeads, layer: nn.Module) -> nn.Module:
    """What computes `layer(tiling(x))`."""
    if not isinstance(layer, PackedLinear):
        return nn.Sequential(tiling, layer)
    kind = TiledPQ2Linear if isinstance(layer, PQ2Linear) else TiledLinear
    tiled = kind.from_matrix(layer.matrix, activations=layer.activations, rotation=layer.rotation)
    tiled.bias, tiled.key_heads, tiled.value_heads = (
        layer.bias,
        tiling.key_heads,
        tiling.value_heads,
    )
    tiled.weight.hold(replace(tiled.weight.contents, column_grid=_grid(tiling)), layer.weight.dtype)
    return tiled.train(layer.training)


def _grid(heads: TileValueHeads | TiledLinear) -> tuple[int, int]:
    return heads.key_heads, heads.value_heads // heads.key_heads


def grouped_order(key_heads: int, value_heads: int, head_size: int = 1) -> Tensor:
    """For each of transformers' features, its place in the file."""
    places = torch.arange(value_heads * head_size).view(-1, key_heads, head_size)
    return places.transpose(0, 1).flatten()
