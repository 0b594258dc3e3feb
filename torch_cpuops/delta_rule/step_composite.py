"""`delta_net_step` as calls of the other ops, and its fake."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_eps, check_float, check_no_gradients, check_shape
from .._core.composite import register_fake, widen, without_autocast
from ..conv import causal_conv1d_update
from ..norm import rms_norm
from .composite import gated_delta_rule_update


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
    update: Callable[..., Tensor] = gated_delta_rule_update,
) -> Tensor:
    check_no_gradients(x=x, qkv=qkv, z=z, conv_state=conv_state, state=state)
    for weight in (conv_weight, a_weight, b_weight, A_log, dt_bias, norm_weight):
        check_no_gradients(weight=weight)
    _check(x, z)
    check_eps(eps)
    _, heads, keys, values = state.shape
    with without_autocast(x):
        a, b = (F.linear(widen(x), widen(weight)) for weight in (a_weight, b_weight))
    g = -widen(A_log).exp() * F.softplus(a + dt_bias)
    mixed = causal_conv1d_update(widen(qkv).mT, conv_state, conv_weight[:, 0], activation="silu").mT
    q, k = mixed[..., : -heads * values].unflatten(-1, (2, -1, keys)).unbind(2)
    v = mixed[..., -heads * values :].unflatten(-1, (heads, values))
    out = update(q, k, v, g, torch.sigmoid(b), state, None, None, True, None)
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
