"""The two orders of a delta-net layer's value heads.

With `nk` key heads and `r` value heads to each, transformers lists the value heads as `[nk, r]`
("grouped") and GGUF as `[r, nk]` ("tiled").
"""

import torch
from torch import Tensor, nn


class TileValueHeads(nn.Module):
    """Puts features in GGUF's order of heads, for a matrix whose columns cannot be reordered."""

    def __init__(self, key_heads: int, value_heads: int) -> None:
        super().__init__()
        self.key_heads = key_heads
        self.value_heads = value_heads

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[-1] // self.value_heads
        heads = x.unflatten(-1, (self.key_heads, self.value_heads // self.key_heads, size))
        return heads.transpose(-3, -2).flatten(-3)

    def extra_repr(self) -> str:
        return f"key_heads={self.key_heads}, value_heads={self.value_heads}"


def grouped_order(key_heads: int, value_heads: int, head_size: int = 1) -> Tensor:
    """For each of transformers' features, its place in the file."""
    places = torch.arange(value_heads * head_size).view(-1, key_heads, head_size)
    return places.transpose(0, 1).flatten()
