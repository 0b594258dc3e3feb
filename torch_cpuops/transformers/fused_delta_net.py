"""Qwen3.5's delta-net layer for inference, with one call for the projections of its input."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._dispatch import has_hooks
from ..delta_rule import gated_delta_rule, gated_delta_rule_update
from ..delta_rule.net_step import delta_net_step
from ..pq2 import project
from ..transformers._delta_functions import cached_conv, may_overwrite
from ..transformers._delta_net import DeltaNet, _spent_state
from ..transformers._norms import NativeNorm
from ..transformers._packing import boundaries_of
from ..transformers._replacement import is_overridden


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
        if tokens == 1 and (out := _step(module, hidden_states, mixed, z, cache)) is not None:
            return parts["out_proj"](out)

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


def step_weights(net: Any) -> tuple[Any, ...] | None:
    """The last arguments of `delta_net_step`, or None if it would skip somebody's code."""
    parts, own = net._modules, net._parameters
    norm = parts["norm"]
    if type(vars(norm).get("forward")) is not NativeNorm or has_hooks(norm):
        return None
    weights = (
        _plain_weight(parts["conv1d"], nn.Conv1d),
        _plain_weight(parts["in_proj_a"], nn.Linear),
        _plain_weight(parts["in_proj_b"], nn.Linear),
        own.get("A_log"),
        own.get("dt_bias"),
        norm._parameters.get("weight"),
    )
    if any(type(weight) is not nn.Parameter for weight in weights):
        return None
    return *weights, norm.variance_epsilon


def _plain_weight(module: nn.Module, kind: type) -> Tensor | None:
    """The weight, if `module` is a `kind` that applies nothing else."""
    if type(module) is not kind or has_hooks(module) or is_overridden(module):
        return None
    has_bias = module._parameters.get("bias", True) is not None
    return None if has_bias else module._parameters.get("weight")


def _step(net: Any, x: Tensor, mixed: Tensor, z: Tensor, cache: Any) -> Tensor | None:
    """One token in one op, if the layer's parts and the cache allow that."""
    index, weights = net.layer_idx, step_weights(net)
    conv_state, state = cache.get_conv_state(index), _spent_state(cache, index)
    if weights is None or state is None or not may_overwrite(conv_state, cache, index):
        return None
    out = delta_net_step(x, mixed, z, conv_state, state, *weights)
    cache.increase_count(index, 0)
    return out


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
