"""Qwen3.5's delta-net layer for inference, with one call for the projections of its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..delta_rule import gated_delta_rule, gated_delta_rule_update
from ..pq2 import project
from ..transformers._delta_functions import cached_conv
from ..transformers._delta_net import DeltaNet, _spent_state
from ..transformers._packing import boundaries_of


class FusedDeltaNet(DeltaNet):
    def __call__(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        module = self.module()
        index = module.layer_idx
        if (
            cache is None
            or torch.is_grad_enabled()
            or not hidden_states.is_cpu
            or attention_mask is not None
            or cache.is_recording_past(index)
            or boundaries_of(kwargs) is not None
        ):
            return super().__call__(hidden_states, cache, attention_mask, **kwargs)

        parts, weights = module._modules, module._parameters
        batch, tokens, _ = hidden_states.shape
        mixed, z = project(hidden_states, (parts["in_proj_qkv"], parts["in_proj_z"]))
        a, b = project(hidden_states, (parts["in_proj_a"], parts["in_proj_b"]))
        mixed = cached_conv(parts["conv1d"], mixed.mT, cache, index, "silu").mT
        q, k, v = mixed.split_with_sizes([module.key_dim, module.key_dim, module.value_dim], dim=2)
        inputs = (
            q.view(batch, tokens, -1, module.head_k_dim),
            k.view(batch, tokens, -1, module.head_k_dim),
            v.view(batch, tokens, -1, module.head_v_dim),
            F.softplus(a.float() + weights["dt_bias"]).mul_(weights["A_log"].float().exp()).neg_(),
            b.sigmoid(),
        )
        out = _advance(inputs, cache, index).view(-1, module.head_v_dim)
        out = parts["norm"](out, z.view(out.shape))
        return parts["out_proj"](out.view(batch, tokens, -1))


def _advance(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor], cache: Any, index: int
) -> Tensor:
    if (state := _spent_state(cache, index)) is not None:
        return gated_delta_rule_update(*inputs, state, use_qk_l2norm_in_kernel=True)
    state = cache.get_recurrent_state(index)
    out, state = gated_delta_rule(
        *inputs,
        initial_state=None if state is None else state.float(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    cache.update_recurrent_state(state, index)
    return out
