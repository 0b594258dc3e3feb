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

from .._core.dispatch import uses_kernel
from .._core.fusing import may_fuse
from .._core.library import ops
from ..packed import bind
from .decoding import Step
from .fused_attention import FusedAttention
from .fused_delta_net import FusedDeltaNet
from .fusion import fuse_mixers
from .norms import KernelNorm
from .releases import is_safe
from .replacement import installed
from .trials import agrees_with_stock

Mixer = Callable[[Tensor, Any, Any], Tensor]  # of the input, the rotary angles and the cache


def prepare_step(model: Any) -> Step | None:
    """None if the model must take its own steps."""
    attends = (layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn"))
    is_fused = all(isinstance(installed(attention), FusedAttention) for attention in attends)
    if not (is_fused and uses_kernel(model.model.norm.weight)):
        return None
    trial = partial(agrees_with_stock, model.config, _step_runner)
    is_alike = is_safe(trial, "the command line decodes through the model's slower Python")
    return _prepared_step(model) if is_alike else None


def _step_runner(model: Any) -> Callable[[list[int], int], Tensor]:
    from .growing_cache import growing_cache  # It imports transformers.

    fuse_mixers(model.model)
    step, cache = _prepared_step(model), growing_cache(model.config)
    return lambda tokens, position: step(tokens, position, cache)


@torch.no_grad()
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
    fused = installed(net)
    step = fused.token_step(like) if isinstance(fused, FusedDeltaNet) else None

    def mix(x: Tensor, _: Any, cache: Any) -> Tensor:
        out = step(x, cache) if step and x.size(1) == 1 else None
        return net(x, cache) if out is None else out

    return mix


def _prepared(module: Any, like: Tensor) -> Callable[[Tensor], Tensor]:
    """The op that `module` would call, or else `module`."""
    if not (isinstance(norm := installed(module), KernelNorm) and may_fuse(module)):
        return bind(module, like)
    op, weight, eps = ops.rms_norm.default, module.weight, getattr(module, norm.form.eps_attribute)
    return lambda x: op(x, weight, eps, norm.form.zero_centered)
