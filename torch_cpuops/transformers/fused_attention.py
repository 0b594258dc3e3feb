"""Llama's and Qwen's attention for inference, with one call for the three projections."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..packed import project
from .replacement import Replacement


class FusedAttention(Replacement):
    def __init__(self, module: Any) -> None:
        super().__init__(module, "one call for q, k and v")
        self.config = module.config
        self.gated = module.config.model_type.startswith("qwen3_5")

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        *,
        follows_cache: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """With `follows_cache` there is no mask, and each token sees all that came before it."""
        module = self.module()
        if (
            cache is None
            or torch.is_grad_enabled()
            or module.training
            or self.config._attn_implementation != "sdpa"
        ):
            return self.stock(hidden_states, position_embeddings, attention_mask, cache, **kwargs)

        parts, size = module._modules, module.head_dim
        batch, tokens, _ = hidden_states.shape
        query, key, value = project(
            hidden_states, (parts["q_proj"], parts["k_proj"], parts["v_proj"])
        )
        gate = None
        if self.gated:
            query, gate = query.view(batch, tokens, -1, 2, size).unbind(3)
        query, key = query.view(batch, tokens, -1, size), key.view(batch, tokens, -1, size)
        if "q_norm" in parts:
            query, key = parts["q_norm"](query), parts["k_norm"](key)
        heads = _rotate(torch.cat([query, key], dim=2), *position_embeddings).transpose(1, 2)
        query, key = heads.split_with_sizes([query.size(2), key.size(2)], dim=1)
        value = value.view(batch, tokens, -1, size).transpose(1, 2)
        key, value = cache.update(key, value, module.layer_idx, kwargs=kwargs)

        if tokens == 1 and attention_mask is None:
            # As queries of one head, the heads of a group read their keys and values only once.
            grouped = query.view(batch, key.size(1), -1, size)
            out = F.scaled_dot_product_attention(grouped, key, value, scale=module.scaling)
        elif follows_cache and key.size(2) > tokens:
            out = _attend_after_past(query, key, value, module.scaling).transpose(1, 2)
        else:
            from transformers.integrations.sdpa_attention import sdpa_attention_forward

            out, _ = sdpa_attention_forward(
                module, query, key, value, attention_mask, scaling=module.scaling, **kwargs
            )
        if gate is not None:
            out = out.reshape(gate.shape) * gate.sigmoid()
        return parts["o_proj"](out.reshape(batch, tokens, -1)), None


def _attend_after_past(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attends to the past and to the new tokens apart, since a mask over both is much slower."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    sizes = [key.size(2) - query.size(2), query.size(2)]
    keys, values = key.split(sizes, dim=2), value.split(sizes, dim=2)
    past, past_log_sum = attend(query, keys[0], values[0], scale=scale)
    new, new_log_sum = attend(query, keys[1], values[1], is_causal=True, scale=scale)
    return past.lerp_(new, (new_log_sum - past_log_sum).sigmoid().unsqueeze(-1).to(new.dtype))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding, in place, to the leading features of `[B, T, heads, size]`."""
    width = cos.size(-1)
    rotary = heads.narrow(-1, 0, width)
    first, second = rotary.chunk(2, dim=-1)
    turned = torch.cat([-second, first], dim=-1)
    rotary.mul_(cos.unsqueeze(2)).addcmul_(turned, sin.unsqueeze(2))
    return heads
