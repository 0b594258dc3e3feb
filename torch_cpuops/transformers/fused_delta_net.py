"""Qwen3.5's delta-net layer at one token: its projections, and one op for all between them."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.fusing import may_fuse
from ..delta_rule import delta_net_step
from ..models import KernelNorm, installed
from ..packed import project
from .layers.delta_functions import may_overwrite
from .layers.delta_net import DeltaNet, spent_state
from .layers.packed_sequences import boundaries_of


class FusedDeltaNet(DeltaNet):
    def __call__(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if (
            isinstance(hidden_states, Tensor)
            and hidden_states.size(1) == 1
            and hidden_states.is_cpu
            and cache is not None
            and attention_mask is None
            and boundaries_of(kwargs) is None
            and (out := self._step(hidden_states, cache)) is not None
        ):
            return out
        return super().__call__(hidden_states, cache, attention_mask, **kwargs)

    def _step(self, x: Tensor, cache: Any) -> Tensor | None:
        """None if the op would skip somebody's code, or the cache does not allow it."""
        net = self.module()
        parts, own, index = net._modules, net._parameters, net.layer_idx
        norm, conv_weight = parts["norm"], _bare_weight(parts["conv1d"], nn.Conv1d)
        others = (own.get("A_log"), own.get("dt_bias"), norm._parameters.get("weight"))
        if not (isinstance(installed(norm), KernelNorm) and may_fuse(norm)) or any(
            type(weight) is not nn.Parameter for weight in (conv_weight, *others)
        ):
            return None
        conv_state, state = cache.get_conv_state(index), spent_state(cache, index)
        if state is None or not may_overwrite(conv_state, cache, index):
            return None
        if (gates := _gates(x, parts["in_proj_a"], parts["in_proj_b"])) is None:
            return None
        gate_input, *gate_weights = gates
        qkv, z = project(x, (parts["in_proj_qkv"], parts["in_proj_z"]))
        weights: Any = (conv_weight, *gate_weights, *others, norm.variance_epsilon)
        out = delta_net_step(gate_input, qkv, z, conv_state, state, *weights)
        cache.increase_count(index, 0)
        return parts["out_proj"](out)


def _gates(x: Tensor, a: Any, b: Any) -> tuple[Any, ...] | None:
    """The op's `x`, and the two weights that it multiplies that by.

    Packed layers run beforehand, and the weights only pick their results apart. That would spread
    an infinity over every head, so layers with hooks, which may mask a head that way, give None.
    """
    weights = _bare_weight(a, nn.Linear), _bare_weight(b, nn.Linear)
    if all(type(weight) is nn.Parameter for weight in weights):
        return x, *weights
    if not all(may_fuse(layer, nn.Linear) for layer in (a, b)):
        return None
    pickers = torch.eye(2 * a.out_features, dtype=x.dtype, device=x.device).chunk(2)
    return torch.cat(project(x, (a, b)), dim=-1), *pickers


def _bare_weight(module: nn.Module, kind: type) -> Tensor | None:
    """The weight, if `module` is a `kind` that applies nothing else."""
    if not may_fuse(module, kind) or module._parameters.get("bias", True) is not None:
        return None
    return module._parameters.get("weight")
