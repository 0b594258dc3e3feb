"""The causal depthwise convolution in front of a delta-net layer."""

import math

import torch
from torch import Tensor, nn

from .._dispatch import call, runs_native
from .._library import ops
from ..custom_op import CustomOp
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
    if runs_native(x, weight, bias, initial_state):
        out, state = call(_conv, x, weight, bias, *options)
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
    if runs_native(x, state, weight, bias):
        return call(_update, x, state, weight, bias, *options)
    return composite.causal_conv1d_update(x, state, weight, bias, *options)


class CausalConv1d(CustomOp):
    """See `causal_conv1d`. Parameters start as those of a depthwise `nn.Conv1d` do."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        bias: bool = True,
        activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        composite.check_activation(activation)
        if kernel_size < 1:
            raise ValueError(f"kernel_size must be at least 1, got {kernel_size}")

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.activation = activation
        self.weight = parameter(channels, kernel_size)
        self.bias = parameter(channels) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.size(1))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward_cpu(
        self,
        x: Tensor,
        *,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return causal_conv1d(
            x,
            self.weight,
            self.bias,
            activation=self.activation,
            initial_state=initial_state,
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
        )

    def extra_repr(self) -> str:
        channels, taps = self.weight.shape
        return f"{channels}, {taps}, bias={self.bias is not None}, activation={self.activation!r}"
