"""Llama's and Qwen's attention for inference, with one call for the three projections."""

from typing import Any

import torch
from torch import Tensor

from ..attention import decode_attention
from ..models import Replacement
from ..packed import project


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
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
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

        if tokens == 1 and attention_mask is None and query.is_cpu:
            out = decode_attention(query, key, value, scale=module.scaling)
        else:
            from transformers.integrations.sdpa_attention import sdpa_attention_forward

            out, _ = sdpa_attention_forward(
                module, query, key, value, attention_mask, scaling=module.scaling, **kwargs
            )
        if gate is not None:
            out = out.reshape(gate.shape) * gate.sigmoid()
        return parts["o_proj"](out.reshape(batch, tokens, -1)), None


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding, in place, to the leading features of `[B, T, heads, size]`."""
    width = cos.size(-1)
    rotary = heads.narrow(-1, 0, width)
    first, second = rotary.chunk(2, dim=-1)
    turned = torch.cat([-second, first], dim=-1)
    rotary.mul_(cos.unsqueeze(2)).addcmul_(turned, sin.unsqueeze(2))
    return heads
