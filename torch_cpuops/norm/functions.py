"""RMSNorm: plain, zero-centred and gated."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._checks import (
    check_between,
    check_choice,
    check_float,
    check_has_last_axis,
    check_number,
    check_shape,
)
from ._composite import fake_gradients, register_fake, widen
from ._dispatch import call, runs_native
from ._library import ops
from .custom_op import CustomOp

_rms_norm = ops.rms_norm.default


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
    zero_centered: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis.

    With `zero_centered` the scale is `1 + weight`. A `gate`, shaped like `x`, multiplies the result
    by its `"silu"` or `"sigmoid"`. As in PyTorch, no `weight` means a scale of one, and no `eps`
    means the machine epsilon of the arithmetic.
    """
    if weight is None or eps is None:
        check_float("x", x)
        check_has_last_axis("x", x)
        if weight is None:
            weight = x.new_full(x.shape[-1:], not zero_centered)
        if eps is None:
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if runs_native(x, weight, gate):
        check_number("eps", eps)
        return call(_rms_norm, x, weight, eps, zero_centered, gate, gate_activation)

    _check(x, weight, eps, gate, gate_activation)
    out = widen(x)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    out = out * (1 + widen(weight) if zero_centered else weight)
    if gate is not None:
        out = out * (torch.sigmoid if gate_activation == "sigmoid" else F.silu)(widen(gate))
    return out.to(x.dtype).contiguous()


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
        _check_options(0.0 if eps is None else eps, gate_activation)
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


def _check_options(eps: float, gate_activation: str) -> None:
    check_between("eps", eps, 0, 1e30)
    check_choice("gate_activation", gate_activation, "silu", "sigmoid", "swish")


def _check(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, gate_activation: str
) -> None:
    check_float("x", x)
    check_float("weight", weight, beside=x)
    check_has_last_axis("x", x)
    check_shape("weight", weight, x.shape[-1:], "x.shape[-1:]")
    if gate is not None:
        check_float("gate", gate, beside=x)
        check_shape("gate", gate, x.shape, "x.shape")
    _check_options(eps, gate_activation)


@register_fake("cpuops::rms_norm")
def _fake(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    _zero_centered: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    _check(x, weight, eps, gate, gate_activation)
    return x.new_empty(x.shape)


@register_fake("cpuops::rms_norm_backward")
def _fake_backward(
    _grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _eps: float,
    _zero_centered: bool,
    gate: Tensor | None,
    _gate_activation: str,
) -> tuple[Tensor, ...]:
    return fake_gradients(x, weight, gate)
