"""The delta rule and the convolution in ONNX, for any length and with no value read in Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.dispatch import disabled
from ..._core.lowering import ONNX_FORMS
from ...conv import causal_conv1d, in_order_of
from .indices import rows_at


class _Rows:
    """Gives each packed sequence a row of its own, padded with zeros. Time is axis 1."""

    def __init__(self, cu_seqlens: Tensor | None, tokens: int) -> None:
        self.bounds = None if cu_seqlens is None else cu_seqlens.long()
        self.tokens = tokens

    def spread(self, x: Tensor) -> Tensor:
        if self.bounds is None:
            return x
        places = self.bounds[:-1, None] + torch.arange(self.tokens)
        places = places.where(places < self.bounds[1:, None], self.tokens)
        return rows_at(torch.cat([x[0], x.new_zeros(1, *x.shape[2:])]), places)

    def join(self, x: Tensor) -> Tensor:
        if self.bounds is None:
            return x
        places = torch.arange(self.tokens)
        sequences = (places[:, None] >= self.bounds[1:]).sum(1)
        return x[sequences, places - self.bounds[sequences]][None]


def _rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor | None,
    output_final_state: bool = True,
) -> tuple[Tensor, Tensor]:
    heads, key_size, value_size = int(v.shape[2]), k.shape[3], v.shape[3]
    q, k = q.float(), k.float()
    if use_qk_l2norm_in_kernel:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q = q * (key_size**-0.5 if scale is None else scale)  # as an attribute, 0 means the default
    q, k = (x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1) for x in (q, k))

    rows = _Rows(cu_seqlens, v.shape[1])  # a token of zeros leaves the state as it is
    q, k, values, g, beta = (rows.spread(x.float().flatten(2)) for x in (q, k, v, g, beta))
    state_shape = (values.shape[0], heads, key_size, value_size)
    state = values.new_zeros(state_shape) if initial_state is None else initial_state
    out, state = torch.onnx.ops.symbolic_multi_out(
        "com.microsoft::LinearAttention",
        (q, k, values, state, g, beta),
        {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": "gated_delta", "scale": 1.0},
        dtypes=(torch.float32, torch.float32),
        shapes=(values.shape, state_shape),
        version=1,
    )
    return rows.join(out).reshape(v.shape).to(v.dtype), state if output_final_state else state[:0]


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    output_final_state: bool = True,
) -> tuple[Tensor, Tensor]:
    """The state may be longer than the taps need."""
    rows, needed = _Rows(cu_seqlens, x.shape[2]), weight.shape[1] - 1
    inputs = rows.spread(x.float().mT).mT
    state = inputs.new_zeros(*inputs.shape[:2], needed) if initial_state is None else initial_state
    history = state.shape[2]
    with disabled():
        latest = state[:, :, history - needed :]
        out, _ = causal_conv1d(inputs, weight, bias, activation=activation, initial_state=latest)
    window = torch.cat([state.float(), inputs], dim=2)
    if rows.bounds is None:
        state = window[:, :, x.shape[2] :]
    else:
        places = (rows.bounds[1:] - rows.bounds[:-1])[:, None, None] + torch.arange(history)
        state = window.gather(2, places.expand(state.shape))
    return rows.join(out.mT).mT.to(x.dtype), state if output_final_state else state[:0]


def _functional_conv(x: Tensor, **arguments: Any) -> tuple[Tensor, Tensor]:
    out, state = _conv(x, **arguments)
    return in_order_of(x, out), state.to(x.dtype).contiguous()


def _conv_update(x: Tensor, **arguments: Any) -> Tensor:
    return in_order_of(x, _in_place(_conv, time_axis=2)(x=x, **arguments))


def _in_place(run: Callable[..., tuple[Tensor, Tensor]], time_axis: int) -> Callable[..., Tensor]:
    def update(
        state: Tensor, state_indices: Tensor | None, cu_seqlens: Tensor | None, **arguments: Any
    ) -> Tensor:
        if state_indices is None:
            out, final = run(initial_state=state, cu_seqlens=cu_seqlens, **arguments)
            state.copy_(final)
            return out
        # Padding sequences use a spare slot in front, which is then dropped.
        slots = (state_indices.long() + 1).clamp(min=0)
        pool = torch.cat([state.new_zeros(1, *state.shape[1:]), state]).float()
        out, final = run(initial_state=rows_at(pool, slots), cu_seqlens=cu_seqlens, **arguments)
        state.copy_(pool.index_put((slots,), final)[1:])

        tokens = out.shape[time_axis]
        is_real = _Rows(cu_seqlens, tokens).join(slots[:, None].expand(-1, tokens)) > 0
        is_real = is_real[:, None] if time_axis == 2 else is_real[:, :, None, None]
        return out.float().where(is_real, 0).to(out.dtype)

    return update


# Results have the ops' own strides, since the program may go on to `view` them.
ONNX_FORMS.update(
    gated_delta_rule=_rule,
    gated_delta_rule_update=_in_place(_rule, time_axis=1),
    causal_conv1d=_functional_conv,
    causal_conv1d_update=_conv_update,
)
