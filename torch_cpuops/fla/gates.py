"""The decays and `beta`, where flash-linear-attention computes them inside its kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_float, check_number, check_rank, check_shape
from .._core.composite import widen


def head_decay(
    v: Tensor, g: Tensor | None, is_raw: bool, A_log: Tensor | None, dt_bias: Tensor | None
) -> Tensor:
    """The gated delta rule's log decay, `[B, T, HV]`."""
    check_float("v", v)
    check_rank("v", v, 4, "[B, T, HV, V]")
    if is_raw and (g is None or A_log is None):
        raise ValueError("use_gate_in_kernel=True needs both g and A_log")
    if g is None:
        return v.new_zeros(v.shape[:3])
    check_float("g", g)
    check_shape("g", g, v.shape[:3], "[B, T, HV]")
    return _activate(g.unsqueeze(-1), A_log, dt_bias, None).squeeze(-1) if is_raw else g


def channel_decay(
    g: Tensor, is_raw: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    """Kimi Delta Attention's log decay, `[B, T, HV, K]`."""
    check_float("g", g)
    check_rank("g", g, 4, "[B, T, HV, K]")
    return _activate(g, A_log, dt_bias, lower_bound) if is_raw else g


def _activate(
    g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    g, (heads, channels) = widen(g), g.shape[2:]
    if dt_bias is not None:
        g = g + _parameter("dt_bias", dt_bias, g, heads, channels)
    rate = 1.0 if A_log is None else _parameter("A_log", A_log, g, heads, 1).exp()
    if lower_bound is None:
        return -rate * F.softplus(g)
    check_number("lower_bound", lower_bound)
    return lower_bound * torch.sigmoid(rate * g)


def _parameter(name: str, tensor: Tensor, g: Tensor, heads: int, channels: int) -> Tensor:
    """Any shape will do: Kimi Linear keeps `A_log` as `[1, 1, HV, 1]`."""
    check_float(name, tensor, beside=g)
    if tensor.numel() != heads * channels:
        raise ValueError(f"{name} must have {heads * channels} elements, got {list(tensor.shape)}")
    return tensor.to(g.dtype).reshape(heads, channels)


def write_strength(beta: Tensor, is_raw: bool, allow_neg_eigval: bool) -> Tensor:
    check_float("beta", beta)
    if beta.dim() == 4:
        raise NotImplementedError("a beta for each value channel is not supported: pass [B, T, HV]")
    if not is_raw:
        if allow_neg_eigval:
            raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
        return beta
    strength = torch.sigmoid(widen(beta))
    return 2 * strength if allow_neg_eigval else strength
