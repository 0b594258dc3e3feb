"""RMSNorm as a layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._core.checks import (
    check_float,
    check_shape,
)
from .._core.custom_op import CustomOp
from .composite import check_options
from .functions import rms_norm


class RMSNorm(CustomOp):
    """See `rms_norm`. It starts with a scale of one. A shape as `features` covers as many axes."""

    def __init__(
        self,
        features: int | Sequence[int],
        eps: float | None = 1e-6,
        zero_centered: bool = False,
        gate_activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options(0.0 if eps is None else eps, gate_activation)
        shape = tuple(features) if isinstance(features, Sequence) else (features,)
        if not shape:
            raise ValueError("features must have at least one axis, got ()")
        self.eps = eps
        self.zero_centered = zero_centered
        self.gate_activation = gate_activation
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    @property
    def normalized_shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0 if self.zero_centered else 1)

    def forward_cpu(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        weight = self.weight
        if weight is None or (axes := weight.dim()) == 1:
            return self._over_last_axis(x, weight, gate)
        check_float("x", x)
        check_shape("weight", weight, x.shape[-axes:], f"x.shape[-{axes}:]")
        if gate is not None:
            check_float("gate", gate)
            check_shape("gate", gate, x.shape, "x.shape")
            gate = gate.flatten(-axes)
        return self._over_last_axis(x.flatten(-axes), weight.flatten(), gate).view(x.shape)

    def _over_last_axis(self, x: Tensor, weight: Tensor | None, gate: Tensor | None) -> Tensor:
        return rms_norm(
            x,
            weight,
            eps=self.eps,
            zero_centered=self.zero_centered,
            gate=gate,
            gate_activation=self.gate_activation,
        )

    def extra_repr(self) -> str:
        features = " x ".join(map(str, self.normalized_shape))
        return f"{features}, eps={self.eps}, zero_centered={self.zero_centered}"
