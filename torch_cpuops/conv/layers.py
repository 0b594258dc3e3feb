"""The causal convolution as a layer."""

import math

import torch
from torch import Tensor, nn

from .._core.custom_op import CustomOp
from . import composite
from .functions import causal_conv1d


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
