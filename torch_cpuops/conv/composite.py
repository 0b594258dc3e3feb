"""The causal convolution as PyTorch calls, and its fakes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.checks import check_choice, check_float, check_no_gradients, check_rank, check_shape
from .._core.composite import fake_gradients, register_fake, widen
from .._core.sequences import count_sequences, count_slots, run_sequences, update_pool


def check_activation(activation: str | None) -> None:
    if activation is not None:
        check_choice("activation", activation, "silu", "swish")


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    _output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    shape = _checked_state_shape(x, weight, bias, activation, initial_state, cu_seqlens)
    state = x.new_zeros(shape) if initial_state is None else initial_state
    out, state = _convolve(x, weight, bias, activation, state, cu_seqlens)
    return out, state.to(x.dtype)


def causal_conv1d_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state_indices: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    _fake_update(x, state, weight, bias, activation, state_indices, cu_seqlens)
    check_no_gradients(x=x, state=state, weight=weight, bias=bias)

    def run(initial: Tensor) -> tuple[Tensor, Tensor]:
        return _convolve(x, weight, bias, activation, initial, cu_seqlens)

    return update_pool(run, state, state_indices, cu_seqlens, time_axis=2)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state: Tensor,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    taps, history = weight.shape[1], state.shape[2]

    def run(span: slice, state: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([widen(state), widen(x[:, :, span])], dim=2)
        tokens = window.shape[2] - history
        # Shifted products, since F.conv1d refuses an empty sequence and obeys autocast.
        out = window[:, :, history:] * weight[:, -1:]
        for back in range(1, taps):
            out = out + window.narrow(2, history - back, tokens) * weight[:, -1 - back, None]
        return out, window[:, :, tokens:]

    out, state = run_sequences(run, state, cu_seqlens, x.shape[2], time_axis=2)
    out = out if bias is None else out + bias[:, None]
    out = (F.silu(out) if activation else out).to(x.dtype)
    return in_order_of(x, out), state


def in_order_of(x: Tensor, out: Tensor) -> Tensor:
    return out.mT.contiguous().mT if _has_channels_last(x) else out.contiguous()


def _has_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()


def _new_in_order_of(x: Tensor) -> Tensor:
    return x.new_empty(x.mT.shape).mT if _has_channels_last(x) else x.new_empty(x.shape)


def _checked_state_shape(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[int, int, int]:
    check_float("x", x)
    check_float("weight", weight, beside=x)
    check_rank("x", x, 3, "[B, C, T]")
    check_rank("weight", weight, 2, "[C, W]")
    check_shape("weight", weight, [x.shape[1], max(weight.shape[1], 1)], "[C, W]")
    if bias is not None:
        check_float("bias", bias, beside=x)
        check_shape("bias", bias, [x.shape[1]], "[C]")
    check_activation(activation)
    shape = (count_sequences(x.shape[0], cu_seqlens), x.shape[1], weight.shape[1] - 1)
    if initial_state is not None:
        check_float("initial_state", initial_state, beside=x)
        check_shape("initial_state", initial_state, shape, "[N, C, W - 1]")
    return shape


@register_fake("cpuops::causal_conv1d")
def _fake(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    count, *shape = _checked_state_shape(x, weight, bias, activation, initial_state, cu_seqlens)
    return _new_in_order_of(x), x.new_empty(count if output_final_state else 0, *shape)


@register_fake("cpuops::causal_conv1d_update")
def _fake_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    count, channels, history = _checked_state_shape(x, weight, bias, activation, None, cu_seqlens)
    check_float("state", state, beside=x)
    check_rank("state", state, 3, "[N, C, W - 1]")
    shape = [count_slots(state, state_indices, count), channels, max(history, state.shape[2])]
    check_shape("state", state, shape, "[N, C, W - 1]")
    return _new_in_order_of(x)


@register_fake("cpuops::causal_conv1d_backward")
def _fake_backward(
    _grad: Tensor,
    _grad_final_state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    _activation: str | None,
    initial_state: Tensor | None,
    *_: object,
) -> tuple[Tensor, ...]:
    return _new_in_order_of(x), *fake_gradients(weight, bias, initial_state)
