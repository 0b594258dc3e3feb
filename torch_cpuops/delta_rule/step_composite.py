"""One token through all of Qwen3.5's delta-net layer that lies between its large projections."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._checks import check_float, check_no_gradients, check_shape
from .._composite import register_fake, widen, without_autocast
from .._dispatch import call, runs_native
from .._library import ops
from ..conv import causal_conv1d_update
from ..norm import rms_norm
from . import gated_delta_rule_update

_step = ops.delta_net_step.default


def delta_net_step(
    x: Tensor,
    qkv: Tensor,
    z: Tensor,
    conv_state: Tensor,
    state: Tensor,
    conv_weight: Tensor,
    a_weight: Tensor,
    b_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
) -> Tensor:
    """The gates, convolution, rule and gated norm. It advances both states in place.

    Args:
        x: the layer's input, `[B, 1, D]`.
        qkv, z: its projections, `[B, 1, C]` and `[B, 1, HV·V]`, where `C = 2·H·K + HV·V`.
        conv_state: the last `W` values of `qkv`, `[B, C, W]`.
        state: `[B, HV, K, V]` float32.
        conv_weight, a_weight, b_weight, A_log, dt_bias, norm_weight: as transformers holds them.

    Returns:
        The input of the output projection, shaped and typed like `z`.
    """
    weights = (conv_weight, a_weight, b_weight, A_log, dt_bias, norm_weight)
    if runs_native(x, qkv, z, conv_state, state, *weights):
        return call(_step, x, qkv, z, conv_state, state, *weights, eps)

    check_no_gradients(x=x, qkv=qkv, z=z, conv_state=conv_state, state=state)
    for weight in weights:
        check_no_gradients(weight=weight)
    _check(x, z)
    _, heads, keys, values = state.shape
    with without_autocast(x):
        a, b = (F.linear(widen(x), widen(weight)) for weight in (a_weight, b_weight))
    g = -widen(A_log).exp() * F.softplus(a + dt_bias)
    mixed = causal_conv1d_update(widen(qkv).mT, conv_state, conv_weight[:, 0], activation="silu").mT
    q, k = mixed[..., : -heads * values].unflatten(-1, (2, -1, keys)).unbind(2)
    v = mixed[..., -heads * values :].unflatten(-1, (heads, values))
    out = gated_delta_rule_update(q, k, v, g, torch.sigmoid(b), state, use_qk_l2norm_in_kernel=True)
    out = rms_norm(out, norm_weight, eps=eps, gate=z.unflatten(-1, (heads, values)))
    return out.flatten(2).to(z.dtype)


def _check(x: Tensor, z: Tensor) -> None:
    check_float("z", z, beside=x)
    check_shape("x", x, [*x.shape[:1], 1, *x.shape[-1:]], "[B, 1, D]")
    check_shape("z", z, [*x.shape[:-1], *z.shape[-1:]], "[B, 1, HV * V]")


@register_fake("cpuops::delta_net_step")
def _fake(x: Tensor, _qkv: Tensor, z: Tensor, *_: object) -> Tensor:
    _check(x, z)
    return z.new_empty(z.shape)
