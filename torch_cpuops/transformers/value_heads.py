"""The two orders of a delta-net layer's value heads.

With `nk` key heads and `r` value heads to each, transformers lists the value heads as `[nk, r]`
("grouped") and GGUF as `[r, nk]` ("tiled").
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..packed import PackedLinear
from ..pq2 import PQ2Linear


class TileValueHeads(nn.Module):
    """Puts features in GGUF's order of heads, for a matrix whose columns cannot be reordered."""

    def __init__(self, key_heads: int, value_heads: int) -> None:
        super().__init__()
        self.key_heads = key_heads
        self.value_heads = value_heads

    def forward(self, x: Tensor) -> Tensor:
        return _transpose_heads(x, self.key_heads, self.value_heads)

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
        return super().forward_cpu(_transpose_heads(x, self.key_heads, self.value_heads))

    def _dense_weight(self) -> Tensor:
        repeats = self.value_heads // self.key_heads
        return _transpose_heads(super()._dense_weight(), repeats, self.value_heads)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        old = prefix + "1."  # release 0.1 saved the Sequential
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
    return tiled.train(layer.training)


def _transpose_heads(x: Tensor, rows: int, heads: int) -> Tensor:
    grid = x.unflatten(-1, (rows, heads // rows, x.shape[-1] // heads))
    return grid.transpose(-3, -2).flatten(-3)


def grouped_order(key_heads: int, value_heads: int, head_size: int = 1) -> Tensor:
    """For each of transformers' features, its place in the file."""
    places = torch.arange(value_heads * head_size).view(-1, key_heads, head_size)
    return places.transpose(0, 1).flatten()
