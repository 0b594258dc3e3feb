"""`nn.MultiheadAttention` with packed weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.checks import check_float, check_shape, check_tensor
from .._core.custom_op import forward_like
from ..attention import encoder_attention, may_replace_sdpa
from .kinds import Kind, register
from .matrices_module import MatricesModule, packed_outputs
from .nested import is_ragged, lengths_of, nested_like, rows_of

_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")

Attended = tuple[Tensor, Tensor | None]  # the result, and the weights if they were asked for
# From an input, its projection, and the rows of `in_proj_weight` that gave it, to a changed one.
Adapter = Callable[[Tensor, Tensor, slice], Tensor]


class PackedMultiheadAttention(MatricesModule, nn.MultiheadAttention):
    """It calls its `out_proj`, which is packed or left as a layer of its own."""

    forward = forward_like(nn.MultiheadAttention)

    def forward_cpu(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        adapter: Adapter | None = None,
    ) -> Attended:
        if is_causal and attn_mask is None:
            raise ValueError("is_causal only says that attn_mask is causal, so it needs that mask")
        if is_ragged(query):
            is_masked = attn_mask is not None or key_padding_mask is not None
            if is_masked or key is not query or value is not query:
                raise ValueError("a nested query must also be the key and value, and have no mask")
            out, weights = self._attend_rows(
                rows_of(query), lengths_of(query), need_weights, adapter
            )
            out = nested_like(query, out)
        else:
            self._check_inputs(query, key, value)
            is_batched = query.dim() == 3
            is_time_major = is_batched and not self.batch_first
            q, k, v = self._project((query, key, value), is_time_major, adapter)
            mask = _joined_masks(q, k, key_padding_mask, attn_mask, is_batched)
            is_causal = is_causal and key_padding_mask is None and not need_weights
            out, weights = self._attend(
                q, k, v, None if is_causal else mask, need_weights, is_causal
            )
            out = out.permute(2, 0, 1, 3) if is_time_major else out.transpose(1, 2)
            out = out.reshape(query.shape)
            weights = weights if is_batched or weights is None else weights[0]
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        return self.out_proj(out), weights

    def attend_rows(self, rows: Tensor, lengths: Tensor) -> Tensor:
        """Self-attention within sequences of these lengths, whose tokens follow one another."""
        return self.out_proj(self._attend_rows(rows, lengths, False, None)[0])

    def _attend_rows(
        self, rows: Tensor, lengths: Tensor, need_weights: bool, adapter: Adapter | None
    ) -> Attended:
        """Only the attention itself sees any padding."""
        qkv = self._in_projection(rows, 0, 3, adapter)
        axes = len(lengths), max(lengths.tolist(), default=0)
        is_token = mask = None
        if len(rows) < axes[0] * axes[1]:
            is_token = (torch.arange(axes[1]) < lengths[:, None]).to(rows.device)
            mask = is_token[:, None, None]
            if need_weights:
                mask = _additive("mask", ~mask, qkv.dtype)
            places = is_token.flatten().nonzero()[:, 0]
            qkv = qkv.new_zeros(is_token.numel(), qkv.size(1)).index_copy_(0, places, qkv)
        q, k, v = self._heads(qkv.unflatten(0, axes), 3, False)
        out, weights = self._attend(q, k, v, mask, need_weights, False)
        out = out.transpose(1, 2).reshape(-1, self.embed_dim)
        if is_token is None:
            return out, weights
        if weights is not None:
            weights = weights.where(is_token[:, None, :, None], 0)
        return out.index_select(0, places), weights

    def _project(
        self, inputs: Sequence[Tensor], is_time_major: bool, adapter: Adapter | None
    ) -> list[Tensor]:
        """The heads of q, k and v. Neighbours with one input and one matrix take one product."""
        heads: list[Tensor] = []
        first = 0
        for last in (1, 2, 3):
            if last == 3 or inputs[last] is not inputs[first] or not _has_one_input_matrix(self):
                projected = self._in_projection(inputs[first], first, last, adapter)
                heads += self._heads(projected, last - first, is_time_major)
                first = last
        return heads

    def _in_projection(self, x: Tensor, first: int, last: int, adapter: Adapter | None) -> Tensor:
        """Those of q, k and v from `first` up to `last`, side by side."""
        bias, part = (
            self._tensor("in_proj_bias"),
            slice(first * self.embed_dim, last * self.embed_dim),
        )
        if not _has_one_input_matrix(self):
            out = self._product(_SEPARATE[first], x, None if bias is None else bias[part])
        elif last - first == 3:
            out = self._product("in_proj_weight", x, bias)
        elif (matrix := self._plain_matrix("in_proj_weight")) is None:
            out = self._product("in_proj_weight", x, bias)[..., part]
        else:
            out = packed_outputs(x, matrix, part.start, part.stop, bias, self.activations)
        return out if adapter is None else adapter(x, out, part)

    def _heads(self, x: Tensor, count: int, is_time_major: bool) -> Sequence[Tensor]:
        """`count` views, each `[B, heads, tokens, head_dim]`."""
        axes = x.shape[:-1] if x.dim() == 3 else (1, x.size(0))
        x = x.view(*axes, count, self.num_heads, self.head_dim)
        return x.permute((2, 1, 3, 0, 4) if is_time_major else (2, 0, 3, 1, 4)).unbind()

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        need_weights: bool,
        is_causal: bool,
    ) -> Attended:
        """`mask` is added to the scores, or without `need_weights` may say which keys are seen."""
        if self.bias_k is not None and self.bias_v is not None:
            k, v, mask = _with_one_more(k, v, mask, self.bias_k, self.bias_v)
        if self.add_zero_attn:
            zeros = k.new_zeros(self.embed_dim)
            k, v, mask = _with_one_more(k, v, mask, zeros, zeros)
        dropout = self.dropout if self.training else 0.0
        if not need_weights:
            is_plain = not (dropout or is_causal) and (mask is None or mask.dtype is torch.bool)
            if is_plain and q.dtype is torch.float32 and may_replace_sdpa(q, k, v):
                return encoder_attention(q, k, v, mask).transpose(1, 2), None
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal), None
        axes, (q, k, v) = q.shape[:2], (x.flatten(0, 1) for x in (q, k, v))
        scale, shape = self.head_dim**-0.5, (*axes, q.size(1), k.size(1))
        scores = torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=scale).view(shape)
        weights = (scores if mask is None else scores + mask).softmax(-1)
        weights = F.dropout(weights, dropout) if dropout else weights
        return torch.bmm(weights.flatten(0, 1), v).unflatten(0, axes), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        check_float("query", query)
        if query.dim() not in (2, 3) or query.size(-1) != self.embed_dim:
            raise ValueError(
                f"query must have 2 or 3 axes, and embed_dim = {self.embed_dim} features in the "
                f"last, got {list(query.shape)}"
            )
        if key is query and value is query and _has_one_input_matrix(self):
            return
        check_float("key", key)
        check_float("value", value)
        axes, time = list(query.shape[:-1]), int(query.dim() == 3 and self.batch_first)
        axes[time] = key.size(time) if key.dim() == query.dim() else axes[time]
        layout = "S" if query.dim() == 2 else "B, S" if time else "S, B"
        check_shape("key", key, [*axes, self.kdim], f"[{layout}, kdim]")
        check_shape("value", value, [*axes, self.vdim], f"[{layout}, vdim]")

    def _reset_parameters(self) -> None:
        """Does nothing: the matrices are trained ones, and the biases belong with them."""


def _joined_masks(
    q: Tensor, k: Tensor, padding: Tensor | None, mask: Tensor | None, is_batched: bool
) -> Tensor | None:
    """What to add to the scores, which are `[B, heads, L, S]`."""
    if mask is not None:
        mask, sizes = _additive("attn_mask", mask, q.dtype), (q.size(2), k.size(2))
        if mask.dim() == 3:
            check_shape("attn_mask", mask, (q.size(0) * q.size(1), *sizes), "[B * heads, L, S]")
            mask = mask.unflatten(0, q.shape[:2])
        else:
            check_shape("attn_mask", mask, sizes, "[L, S]")
    if padding is None:
        return mask
    padding, sizes = _additive("key_padding_mask", padding, q.dtype), (q.size(0), k.size(2))
    expected = (sizes, "[B, S]") if is_batched else (sizes[1:], "[S]")
    check_shape("key_padding_mask", padding, *expected)
    padding = padding.view(sizes[0], 1, 1, sizes[1])
    return padding if mask is None else mask + padding


def _additive(name: str, mask: Tensor, dtype: torch.dtype) -> Tensor:
    check_tensor(name, mask)
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or floating-point, got {mask.dtype}")
    return mask.to(dtype)


def _with_one_more(
    k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Appends a key and a value that every query of the batch may see."""

    def appended(heads: Tensor, token: Tensor) -> Tensor:
        token = token.to(heads.dtype).view(heads.size(1), 1, -1)
        return torch.cat([heads, token.expand(heads.size(0), -1, -1, -1)], 2)

    if mask is not None:
        mask = F.pad(mask, (0, 1), value=mask.dtype is torch.bool)
    return appended(k, key), appended(v, value), mask


@register
class AttentionKind(Kind):
    dense, packed = nn.MultiheadAttention, PackedMultiheadAttention
    read_children = ("out_proj",)

    def weight_names(self, layer: Any) -> Sequence[str]:
        return ("in_proj_weight",) if _has_one_input_matrix(layer) else _SEPARATE


def _has_one_input_matrix(layer: nn.MultiheadAttention) -> bool:
    return layer.kdim == layer.vdim == layer.embed_dim
