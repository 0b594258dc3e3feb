"""The command line's step: a list of ops whose arguments are looked up beforehand.

Each matrix product sweeps the interpreter out of the caches, so the module calls and checks
between two of them cost several times what they otherwise would. This leaves them out, along with
the `forward` of the model and of its layers. So it is only for a model as `load_gguf` returned it:
a hook or a later change may have no effect.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._dispatch import runs_native
from .._library import ops
from ..pq2 import PQ2MLP
from ..pq2.linear import can_share_input, project_arguments
from ..pq2.mlp import fused_arguments
from ..transformers._norms import NativeNorm
from ..transformers._releases import is_safe
from ..transformers._replacement import installed
from .decoding import Step
from .fused_attention import FusedAttention
from .fused_delta_net import FusedDeltaNet, step_weights
from .fusion import fuse_mixers
from .growing_cache import growing_cache
from .trials import agrees_with_stock

Mixer = Callable[[Tensor, Any, Any], Tensor]  # of the input, the rotary angles and the cache


def prepare_step(model: Any) -> Step | None:
    """None if the model must take its own steps."""
    attends = (layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn"))
    is_fused = all(isinstance(installed(attention), FusedAttention) for attention in attends)
    if not (is_fused and runs_native(model.model.norm.weight)):
        return None
    trial = partial(agrees_with_stock, model.config, _step_runner)
    is_alike = is_safe(trial, "the command line decodes through the model's slower Python")
    return _prepared_step(model) if is_alike else None


def _step_runner(model: Any) -> Callable[[list[int], int], Tensor]:
    fuse_mixers(model)
    step, cache = _prepared_step(model), growing_cache(model.config)
    return lambda tokens, position: step(tokens, position, cache)


def _prepared_step(model: Any) -> Step:
    text, like = model.model, model.model.norm.weight
    layers = [
        (
            _prepared(layer.input_layernorm, like),
            _mixer(layer, like),
            _prepared(layer.post_attention_layernorm, like),
            _prepared(layer.mlp, like),
        )
        for layer in text.layers
    ]
    last_norm, head = _prepared(text.norm, like), _prepared(model.lm_head, like)

    def step(tokens: list[int], position: int, cache: Any) -> Tensor:
        x = text.embed_tokens(torch.tensor([tokens]))
        angles = text.rotary_emb(x, torch.arange(position, position + len(tokens))[None])
        for first_norm, mixer, second_norm, mlp in layers:
            x += mixer(first_norm(x), angles, cache)
            x += mlp(second_norm(x))
        return head(last_norm(x[:, -1:]))

    return step


def _mixer(layer: Any, like: Tensor) -> Mixer:
    if hasattr(layer, "self_attn"):
        attend = layer.self_attn.forward
        return lambda x, angles, cache: attend(x, angles, None, cache, follows_cache=True)[0]

    net = layer.linear_attn
    projections = (net.in_proj_qkv, net.in_proj_z)
    weights = step_weights(net) if isinstance(installed(net), FusedDeltaNet) else None
    if weights is None or not can_share_input(like, projections):
        return lambda x, _, cache: net(x, cache)
    project = _bound(ops.pq2_project.default, *project_arguments(projections))
    delta_net_step, out_proj = ops.delta_net_step.default, _prepared(net.out_proj, like)
    index = net.layer_idx

    def mix(x: Tensor, _: Any, cache: Any) -> Tensor:
        states = cache.get_conv_state(index), cache.get_recurrent_state(index)
        if x.size(1) > 1 or states[1] is None:
            return net(x, cache)
        out = delta_net_step(x, *project(x), *states, *weights)
        cache.increase_count(index, 0)
        return out_proj(out)

    return mix


def _prepared(module: Any, like: Tensor) -> Callable[[Tensor], Tensor]:
    """The op that `module` would call, or else `module`."""
    if isinstance(module, PQ2MLP) and (arguments := fused_arguments(module, like)):
        return _bound(ops.pq2_mlp.default, *arguments)
    if can_share_input(like, (module,)):
        matrix = (module.packed_data, module.out_features, module.bias)
        options = (module.activations, module.signs, module.block_size)
        return _bound(ops.pq2_gemm.default, *matrix, *options)
    if isinstance(norm := installed(module), NativeNorm):
        eps = getattr(module, norm.form.eps_attribute)
        return _bound(ops.rms_norm.default, module.weight, eps, norm.form.zero_centered)
    return module


def _bound(op: Callable[..., Any], *arguments: Any) -> Callable[[Tensor], Any]:
    return lambda x: op(x, *arguments)
