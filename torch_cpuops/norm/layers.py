"""The norms as layers."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._core.checks import (
    check_eps,
    check_float,
    check_shape,
)
from .._core.custom_op import CustomOp
from .composite import check_options
from .functions import layer_norm, rms_norm

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)


def _shape_of(features: int | Sequence[int]) -> tuple[int, ...]:
    shape = tuple(features) if isinstance(features, Sequence) else (features,)
    if not shape:
        raise ValueError("features must have at least one axis, got ()")
    return shape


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
        shape = _shape_of(features)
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


class LayerNorm(CustomOp):
    """See `layer_norm`. Its arguments and its state dict are those of `nn.LayerNorm`."""

    def __init__(
        self,
        features: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_eps(eps)
        self.normalized_shape = _shape_of(features)
        self.eps = eps

        def parameter() -> nn.Parameter:
            return nn.Parameter(torch.empty(self.normalized_shape, device=device, dtype=dtype))

        self.weight: nn.Parameter | None
        self.bias: nn.Parameter | None
        self.register_parameter("weight", parameter() if elementwise_affine else None)
        self.register_parameter("bias", parameter() if elementwise_affine and bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward_cpu(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        out = layer_norm(
            self._joined("x", x),
            self._joined("weight", self.weight),
            self._joined("bias", self.bias),
            eps=self.eps,
            residual=self._joined("residual", residual),
            scale=self._joined("scale", scale),
            shift=self._joined("shift", shift),
        )
        return out if len(self.normalized_shape) == 1 else out.view(x.shape)

    def _joined(self, name: str, tensor: _MaybeTensor) -> _MaybeTensor:
        """With the features as one axis."""
        if not isinstance(tensor, Tensor):
            return tensor
        features = self.normalized_shape
        if tensor.shape[-len(features) :] != features:
            raise ValueError(
                f"{name} must end with the features {list(features)}, got {list(tensor.shape)}"
            )
        return tensor if len(features) == 1 else tensor.flatten(-len(features))

    def extra_repr(self) -> str:
        return f"{' x '.join(map(str, self.normalized_shape))}, eps={self.eps}"
