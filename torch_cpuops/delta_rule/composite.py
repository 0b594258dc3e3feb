"""The gated delta rule as PyTorch calls, and its fakes.

It takes a chunk of tokens at a time, as csrc/kernels/delta_chunk.h describes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import (
    check_between,
    check_dtype,
    check_float,
    check_no_gradients,
    check_rank,
    check_shape,
)
from .._core.composite import fake_gradients, register_fake, without_autocast
from .._core.sequences import count_sequences, count_slots, run_sequences, update_pool

_CHUNK = 32


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    _output_final_state: bool,
    normalize: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    shape = _checked_state_shape(q, k, v, g, beta, scale, initial_state, cu_seqlens)
    out_dtype, dtype = v.dtype, _state_dtype(v)
    state = v.new_zeros(shape, dtype=dtype) if initial_state is None else initial_state.to(dtype)
    with without_autocast(v):
        # From here on the axes are [B, head, T, channel].
        g = g if g.dim() == 4 else g.unsqueeze(-1)
        q, k, v, g, beta = (x.to(dtype).transpose(1, 2) for x in (q, k, v, g, beta.unsqueeze(-1)))
        if normalize:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))

        def run(span: slice, state: Tensor) -> tuple[Tensor, Tensor]:
            inputs = [x[:, :, span] for x in (q, k, v, g, beta)]
            outs = [inputs[2][:, :, :0]]
            for first in range(0, inputs[0].shape[2], _CHUNK):
                out, state = _chunk(state, *(x[:, :, first : first + _CHUNK] for x in inputs))
                outs.append(out)
            return torch.cat(outs, dim=2), state

        out, state = run_sequences(run, state, cu_seqlens, q.shape[2], time_axis=2)
    return out.transpose(1, 2).to(out_dtype).contiguous(), state


def _chunk(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """A product's zeros would carry a NaN back in time or across a reset, so NaNs go round them."""
    q, k, v, g, beta = inputs
    tokens = q.shape[2]
    is_kept = g.exp() != 0
    first_kept = is_kept[:, :, :1].expand_as(k[:, :, :1]).to(k.dtype)
    faults = F.pad(first_kept @ _faults(state), (0, 0, 0, tokens - 1))
    faults = faults + (_faults(k) + _faults(beta) + _faults(g.exp())).sum(3, keepdim=True)
    state, k, beta = map(_finite, (state, k, beta))
    g = g.nan_to_num(0, 0, -torch.inf)

    later = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).tril(-1)
    resets = (~is_kept.any(3, keepdim=True)).cumsum(2)
    reaches = (resets == resets.mT).tril()  # [t, s]: whether token s can affect token t
    # since[t, s] is the decay from token s to token t. Each is summed afresh: the difference of two
    # running sums would lose precision at a huge g, and be NaN at -inf.
    since = torch.where(later.unsqueeze(-1), g.unsqueeze(3), 0).cumsum(2).exp()
    so_far = g.cumsum(2).exp()
    # Each `where` on a zero stops a gradient that has overflowed on its way through a huge state.
    is_read = so_far != 0
    so_far = so_far.where(is_read, 0)

    def links(readers: Tensor) -> Tensor:
        if g.shape[-1] == 1:
            return (readers @ k.mT * since.squeeze(-1)).where(reaches, 0)
        return (readers.unsqueeze(3) * since * k.unsqueeze(2)).sum(-1).where(reaches, 0)

    def recalled(readers: Tensor) -> Tensor:
        return (readers * so_far).where(is_read, 0) @ state

    lower = (beta * links(k)).where(reaches & later, 0)
    updates, overflows = _solve(lower, beta * (v - recalled(k)), reaches)
    faults = reaches.to(k.dtype) @ (faults + overflows)
    nans = faults.masked_fill(faults > 0, torch.nan)
    written = (k * since[:, :, -1]).mT.where(reaches[:, :, -1:], 0) @ (updates + nans[:, :, -1:])
    return recalled(q) + links(q) @ updates + nans, written.addcmul(so_far[:, :, -1:].mT, state)


def _solve(lower: Tensor, right: Tensor, reaches: Tensor) -> tuple[Tensor, Tensor]:
    """A finite `x` with `x + lower @ x = right`, and the faults where there is none."""
    # By the inverse, since in torch's substitution an overflow would cross a reset.
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    inverse = torch.linalg.solve_triangular(
        _finite(lower), identity, upper=False, unitriangular=True
    ).where(reaches, 0)
    rough = inverse @ _finite(right)
    x = _finite(rough)
    error = right - rough - lower @ x  # which matters where keys are alike
    return _finite(x + inverse @ _finite(error)), _faults(error)


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _faults(x: Tensor) -> Tensor:
    """1 where `x` is not finite, and 0 elsewhere. `isfinite` takes several times as long."""
    return (x.detach() - x.detach()).nan_to_num(1)


def gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    state_indices: Tensor | None,
    scale: float | None,
    normalize: bool,
    cu_seqlens: Tensor | None,
) -> Tensor:
    _fake_update(q, k, v, g, beta, state, state_indices, scale, normalize, cu_seqlens)
    check_no_gradients(q=q, k=k, v=v, g=g, beta=beta, state=state)

    def run(initial: Tensor) -> tuple[Tensor, Tensor]:
        return gated_delta_rule(q, k, v, g, beta, scale, initial, True, normalize, cu_seqlens)

    return update_pool(run, state, state_indices, cu_seqlens, time_axis=1)


def _state_dtype(v: Tensor) -> torch.dtype:
    return torch.promote_types(v.dtype, torch.float32)


def _checked_state_shape(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[int, ...]:
    check_float("q", q)
    for name, tensor in (("k", k), ("v", v), ("g", g), ("beta", beta)):
        check_float(name, tensor, beside=q)
    check_rank("q", q, 4, "[B, T, H, K]")
    check_rank("v", v, 4, "[B, T, HV, V]")
    batch, tokens, key_heads, key_size = q.shape
    heads, value_size = v.shape[2:]
    if key_heads == 0 or key_size == 0:
        raise ValueError(f"q must have H and K of at least 1, got {list(q.shape)}")
    check_shape("k", k, q.shape, "[B, T, H, K]")
    check_shape("v", v, [batch, tokens, heads, value_size], "[B, T, HV, V]")
    if heads == 0 or heads % key_heads:
        raise ValueError(f"v must have a multiple of q's {key_heads} heads, got {heads}")
    if g.dim() == 4:
        check_shape("g", g, [batch, tokens, heads, key_size], "[B, T, HV, K]")
    else:
        check_shape("g", g, [batch, tokens, heads], "[B, T, HV]")
    check_shape("beta", beta, [batch, tokens, heads], "[B, T, HV]")
    if scale is not None:
        check_between("scale", scale, -1e30, 1e30)

    shape = (count_sequences(batch, cu_seqlens), heads, key_size, value_size)
    if initial_state is not None:
        check_dtype("initial_state", initial_state, torch.float32, _state_dtype(v), beside=q)
        check_shape("initial_state", initial_state, shape, "[N, HV, K, V]")
    return shape


@register_fake("cpuops::gated_delta_rule")
def _fake(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    _normalize: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    count, *head_shape = _checked_state_shape(q, k, v, g, beta, scale, initial_state, cu_seqlens)
    state = v.new_empty(count if output_final_state else 0, *head_shape, dtype=torch.float32)
    return v.new_empty(v.shape), state


@register_fake("cpuops::gated_delta_rule_update")
def _fake_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    state_indices: Tensor | None = None,
    scale: float | None = None,
    _normalize: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    count, *head_shape = _checked_state_shape(q, k, v, g, beta, scale, None, cu_seqlens)
    check_dtype("state", state, torch.float32, _state_dtype(v), beside=q)
    check_rank("state", state, 4, "[N, HV, K, V]")
    slots = count_slots(state, state_indices, count)
    check_shape("state", state, [slots, *head_shape], "[N, HV, K, V]")
    return v.new_empty(v.shape)


@register_fake("cpuops::gated_delta_rule_backward")
def _fake_backward(
    _grad: Tensor,
    _grad_final_state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    _scale: float | None,
    initial_state: Tensor | None,
    *_: object,
) -> tuple[Tensor, ...]:
    return fake_gradients(q, k, v, g, beta, initial_state)
