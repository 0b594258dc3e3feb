"""A decoder layer's step of one token, as a few ops whose arguments are looked up beforehand.

Each matrix product sweeps the interpreter out of the caches, so the module calls and checks
between two of them cost several times what they otherwise would. Here they are made once, and
again whenever the layer changes. A part that is hooked, wrapped or replaced is called as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._dispatch import has_hooks, runs_native
from .._library import ops
from ..pq2 import PQ2MLP, project
from ..pq2.linear import can_share_input, is_plain, project_arguments
from ..pq2.mlp import fused_arguments
from ..transformers._delta_functions import may_overwrite
from ..transformers._delta_net import _spent_state
from ..transformers._norms import NativeNorm
from ..transformers._packing import boundaries_of
from ..transformers._replacement import Replacement, is_overridden
from .fused_delta_net import FusedDeltaNet
from .snapshot import Snapshot

_delta_net_step = ops.delta_net_step.default


class FusedLayer(Replacement):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, "a decode step of prepared calls")
        self.step: _Step | None = None

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        module = self.module()
        if (
            torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or torch.is_autocast_enabled("cpu")
            or args
            or kwargs.get("cache") is None
            or module.training
            or not runs_native(hidden_states)
            or hidden_states.size(1) != 1
        ):
            self.step = None  # It may hold weights that the layer has since dropped.
            return self.stock(hidden_states, *args, **kwargs)

        step = self.step
        if step is None or step.dtype is not hidden_states.dtype or not step.snapshot.is_current():
            step = self.step = _Step(module, hidden_states)
        x = hidden_states + step.mixer(step.first_norm(hidden_states), kwargs)
        return x + step.mlp(step.second_norm(x))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "step": None}


class _Step:
    def __init__(self, layer: Any, x: Tensor) -> None:
        self.snapshot, self.dtype = Snapshot(layer), x.dtype
        self.first_norm = _prepared(layer.input_layernorm, x)
        self.second_norm = _prepared(layer.post_attention_layernorm, x)
        self.mlp = _prepared(layer.mlp, x)
        self.mixer: Callable[[Tensor, dict[str, Any]], Tensor] = (
            partial(_attend, layer.self_attn)
            if hasattr(layer, "self_attn")
            else _DeltaNetStep(layer.linear_attn, x)
        )


def _attend(attention: nn.Module, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
    return attention(hidden_states=x, **kwargs)[0]


class _DeltaNetStep:
    def __init__(self, net: Any, x: Tensor) -> None:
        self.net, self.weights = net, _step_weights(net)
        if self.weights is None:
            return
        self.out_proj = _prepared(net.out_proj, x)
        layers = (net.in_proj_qkv, net.in_proj_z)
        self.project: Callable[[Tensor], Any] = (
            _bound(ops.pq2_project.default, *project_arguments(layers))
            if can_share_input(x, layers)
            else partial(project, layers=layers)
        )

    def __call__(self, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
        cache = kwargs["cache"]
        if self.weights and kwargs.get("attention_mask") is None and boundaries_of(kwargs) is None:
            index = self.net.layer_idx
            conv_state, state = cache.get_conv_state(index), _spent_state(cache, index)
            if state is not None and may_overwrite(conv_state, cache, index):
                out = _delta_net_step(x, *self.project(x), conv_state, state, *self.weights)
                cache.increase_count(index, 0)
                return self.out_proj(out)
        unused = ("position_embeddings", "position_ids")
        return self.net(hidden_states=x, **{k: v for k, v in kwargs.items() if k not in unused})


def _step_weights(net: Any) -> tuple[Any, ...] | None:
    """The last arguments of `delta_net_step`, or None if it would skip somebody's code."""
    if not (_runs(net, FusedDeltaNet) and _runs(net.norm, NativeNorm)):
        return None
    parts: dict[Any, Any] = {
        net.conv1d: nn.Conv1d,
        net.in_proj_a: nn.Linear,
        net.in_proj_b: nn.Linear,
    }
    for part, kind in parts.items():
        if (
            type(part) is not kind
            or has_hooks(part)
            or is_overridden(part)
            or part.bias is not None
        ):
            return None
    weights = (*(part.weight for part in parts), net.A_log, net.dt_bias, net.norm.weight)
    if not runs_native(*weights) or any(type(weight) is not nn.Parameter for weight in weights):
        return None
    return *weights, net.norm.variance_epsilon


def _prepared(module: Any, x: Tensor) -> Callable[[Tensor], Tensor]:
    """The op that `module` would call for inputs of the dtype of `x`; or else `module`."""
    if is_plain(module, PQ2MLP) and (arguments := fused_arguments(module, x)):
        return _bound(ops.pq2_mlp.default, *arguments)
    if can_share_input(x, (module,)):
        matrix = (module.packed_data, module.out_features, module.bias)
        return _bound(
            ops.pq2_gemm.default, *matrix, module.activations, module.signs, module.block_size
        )
    if _runs(module, NativeNorm) and type(module.weight) is nn.Parameter:
        form = module.forward.form
        if module.weight.dtype is x.dtype and form.gate_activation is None:
            eps = getattr(module, form.eps_attribute)
            return _bound(ops.rms_norm.default, module.weight, eps, form.zero_centered)
    return module


def _runs(module: nn.Module, kind: type[Replacement]) -> bool:
    """Whether calling `module` runs a replacement of this kind and nothing else."""
    return type(vars(module).get("forward")) is kind and not has_hooks(module)


def _bound(op: Callable[..., Any], *arguments: Any) -> Callable[[Tensor], Any]:
    return lambda x: op(x, *arguments)
