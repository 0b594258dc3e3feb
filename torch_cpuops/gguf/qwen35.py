"""Undoes what llama.cpp's converter does to Qwen3.5's weights.

With `nk` key heads and `r` value heads to each, transformers lists the value heads as `[nk, r]`
("grouped") and GGUF as `[r, nk]` ("tiled").
"""

from typing import Any

from torch import Tensor, nn

from .._core.text import quoted

_PER_VALUE_HEAD = (".attn_gate.weight", ".ssm_alpha.weight", ".ssm_beta.weight", ".ssm_dt.bias")


class TileValueHeads(nn.Module):
    """Puts features in GGUF's order of heads, for a matrix whose columns cannot be reordered."""

    def __init__(self, key_heads: int, value_heads: int) -> None:
        super().__init__()
        self.key_heads = key_heads
        self.value_heads = value_heads

    def forward(self, x: Tensor) -> Tensor:
        return _swap_heads(x, -1, self.key_heads, self.value_heads // self.key_heads)

    def extra_repr(self) -> str:
        return f"key_heads={self.key_heads}, value_heads={self.value_heads}"


def group_value_heads(data: Tensor, axis: int, config: Any) -> Tensor:
    key_heads = config.linear_num_key_heads
    return _swap_heads(data, axis, config.linear_num_value_heads // key_heads, key_heads)


def restore_rows(name: str, data: Tensor, config: Any) -> Tensor:
    """`data` is float32, or for a matrix perhaps PQ2_0 blocks: whole rows move either way."""
    if name.endswith("norm.weight") and not name.endswith(".ssm_norm.weight"):
        return data - 1
    if name.endswith(_PER_VALUE_HEAD):
        return group_value_heads(data, 0, config)
    if name.endswith(".ssm_a"):
        if (data > 0).any():
            raise ValueError(f"tensor {quoted(name)} holds a positive value; expected -exp(A_log)")
        return group_value_heads(data.neg().log(), 0, config)
    if name.endswith((".attn_qkv.weight", ".ssm_conv1d.weight")):
        first_value_row = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        data[first_value_row:] = group_value_heads(data[first_value_row:], 0, config)
    return data


def _swap_heads(data: Tensor, axis: int, outer: int, inner: int) -> Tensor:
    axis %= data.ndim
    heads = data.unflatten(axis, (outer, inner, data.shape[axis] // (outer * inner)))
    return heads.transpose(axis, axis + 1).flatten(axis, axis + 2)
