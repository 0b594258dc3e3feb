"""The causal convolution as functions."""

from torch import Tensor

from .._core.dispatch import call, uses_kernel
from .._core.fx import is_traced, record, record_write
from .._core.library import ops
from . import composite

_conv = ops.causal_conv1d.default
_update = ops.causal_conv1d_update.default


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolve each channel with its own `W` taps, the last of which meets the current token.

    Args:
        x: `[B, C, T]` in either memory order, which the output keeps.
        weight: `[C, W]`.
        bias: `[C]`.
        activation: `None`, or `"silu"`, which may be spelled `"swish"`.
        initial_state: the `W - 1` inputs before each sequence, `[N, C, W - 1]`; never written.
        cu_seqlens: `[N + 1]` boundaries of sequences packed into a batch of 1.

    Returns:
        `out`, and the final state in `x`'s dtype if asked for.
    """
    options = (activation, initial_state, output_final_state, cu_seqlens)
    if uses_kernel(x, weight, bias, initial_state):
        out, state = call(_conv, x, weight, bias, *options)
    elif is_traced(x, weight, bias, initial_state):
        return record(
            causal_conv1d,
            x,
            weight,
            bias,
            activation=activation,
            initial_state=initial_state,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
        )
    else:
        out, state = composite.causal_conv1d(x, weight, bias, *options)
    return out, state if output_final_state else None


def causal_conv1d_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d` that advances `state` in place, and gives no gradients.

    `state` may hold more than the last `W - 1` inputs. `state_indices` picks slots of a pool, as in
    `gated_delta_rule_update`.
    """
    options = (activation, state_indices, cu_seqlens)
    if uses_kernel(x, state, weight, bias):
        return call(_update, x, state, weight, bias, *options)
    if is_traced(x, state, weight, bias):
        return record_write(
            causal_conv1d_update,
            x,
            state,
            weight,
            bias,
            activation=activation,
            state_indices=state_indices,
            cu_seqlens=cu_seqlens,
        )
    return composite.causal_conv1d_update(x, state, weight, bias, *options)
