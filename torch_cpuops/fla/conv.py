"""causal-conv1d 1.7's two functions."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_float, check_integer, check_rank, check_shape, has_values
from .._core.sequences import count_slots, update_pool
from ..conv import causal_conv1d
from ..conv import causal_conv1d_update as update_in_place


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`causal_conv1d` on `[B, C, T]`, with `(out, final_states)` only if `return_final_states`.

    `seq_idx`, `[B, T]`, numbers each token's sequence, and is negative for padding, whose output is
    zero. `initial_states` then precede each row's first sequence.
    """
    if seq_idx is not None:
        if return_final_states:
            raise ValueError("return_final_states cannot be used with seq_idx")
        return _convolve_sequences(x, weight, bias, seq_idx, initial_states, activation)
    out, states = causal_conv1d(
        x,
        weight,
        bias,
        activation=activation,
        initial_state=initial_states,
        output_final_state=return_final_states,
    )
    if states is None:
        return out
    if final_states_out is None:
        return out, states
    check_float("final_states_out", final_states_out, beside=x)
    check_shape("final_states_out", final_states_out, states.shape, "[B, C, W - 1]")
    return out, final_states_out.copy_(states)


def _convolve_sequences(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor,
    initial_states: Tensor | None,
    activation: str | None,
) -> Tensor:
    """Lays the rows end to end, and makes each run of one number a packed sequence."""
    for name, tensor, rank, layout in (("x", x, 3, "[B, C, T]"), ("weight", weight, 2, "[C, W]")):
        check_float(name, tensor)
        check_rank(name, tensor, rank, layout)
    (batch, channels, tokens), history = x.shape, weight.shape[1] - 1
    check_integer("seq_idx", seq_idx)
    check_shape("seq_idx", seq_idx, [batch, tokens], "[B, T]")

    is_start = torch.ones_like(seq_idx, dtype=torch.bool)
    is_start[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    _check_none_resumes(seq_idx, is_start, history)
    starts = is_start.flatten().nonzero().flatten()
    states = None
    if initial_states is not None:
        check_float("initial_states", initial_states, beside=x)
        check_shape("initial_states", initial_states, [batch, channels, history], "[B, C, W - 1]")
        opens_row = (starts % tokens == 0).view(-1, 1, 1)
        states = torch.where(opens_row, initial_states[starts // tokens], 0)
    out, _ = causal_conv1d(
        x.mT.reshape(1, batch * tokens, channels).mT,
        weight,
        bias,
        activation=activation,
        initial_state=states,
        cu_seqlens=F.pad(starts, (0, 1), value=batch * tokens),
    )
    return out.mT.reshape(batch, tokens, channels).masked_fill(seq_idx.unsqueeze(-1) < 0, 0).mT


def _check_none_resumes(seq_idx: Tensor, is_start: Tensor, history: int) -> None:
    """causal-conv1d would let such a sequence see its earlier part across the gap."""
    windows = F.pad(seq_idx, (history + 1, 0), value=-1).unfold(1, history, 1)[:, 1:-1]
    resumes = (is_start & (seq_idx >= 0) & (windows == seq_idx.unsqueeze(-1)).any(-1)).any()
    message = "seq_idx must not return to a sequence within the width of the convolution"
    if not has_values(resumes):
        torch._assert_async(~resumes, message)
    elif resumes:
        raise ValueError(message)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolves `[B, C]` or `[B, C, T]`, and advances `conv_state` in place.

    With `cache_seqlens`, `[B]`, a state is a ring that is next written at that position.
    `conv_state_indices`, `[B]`, picks slots of a pool, and is negative for padding.
    """
    arguments = (x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
    if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in arguments):
        return _UpdateWithoutGradients.apply(*arguments)
    check_float("x", x)
    tokens = x.unsqueeze(-1) if x.dim() == 2 else x
    update = partial(update_in_place, weight=weight, bias=bias, activation=activation)
    if cache_seqlens is None:
        out = update(tokens, conv_state, state_indices=conv_state_indices)
    else:
        out = _update_rings(update, tokens, conv_state, cache_seqlens, conv_state_indices)
    return out.squeeze(-1) if x.dim() == 2 else out


class _UpdateWithoutGradients(torch.autograd.Function):
    """Callers of causal-conv1d need no `no_grad`, so the error waits for a backward pass."""

    @staticmethod
    def forward(_context: Any, *arguments: Any) -> Tensor:
        return causal_conv1d_update(*arguments).clone()  # a view could not be written later

    @staticmethod
    def backward(_context: Any, *_: Tensor) -> None:
        raise RuntimeError("causal_conv1d_update gives no gradients: use causal_conv1d_fn")


def _update_rings(
    update: partial[Tensor], x: Tensor, pool: Tensor, positions: Tensor, indices: Tensor | None
) -> Tensor:
    check_float("conv_state", pool)
    check_rank("x", x, 3, "[B, C] or [B, C, T]")
    check_rank("conv_state", pool, 3, "[B, C, length]")
    check_integer("cache_seqlens", positions)
    check_shape("cache_seqlens", positions, x.shape[:1], "[B]")
    shape = [count_slots(pool, indices, x.shape[0]), x.shape[1], pool.shape[2]]
    check_shape("conv_state", pool, shape, "[B, C, length]")

    def run(rings: Tensor) -> tuple[Tensor, Tensor]:
        oldest_first = _rotated(rings, positions.long())
        out = update(x, oldest_first)
        return out, _rotated(oldest_first, -positions.long() - x.shape[2])

    return update_pool(run, pool, indices, None, time_axis=2)


def _rotated(rings: Tensor, first: Tensor) -> Tensor:
    length = rings.shape[2]
    order = (first.view(-1, 1, 1) + torch.arange(length, device=rings.device)) % length
    return rings.gather(2, order.expand_as(rings))
