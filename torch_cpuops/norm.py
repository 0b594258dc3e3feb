"""RMSNorm: plain, zero-centred and gated."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._checks import check_between, check_choice, check_float, check_has_last_axis, check_shape
from ._composite import fake_gradients, register_fake, widen
from ._dispatch import call, runs_native
from ._library import ops
from .custom_op import CustomOp

_rms_norm = ops.rms_norm.default


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis.

    With `zero_centered` the scale is `1 + weight`. A `gate`, shaped like `x`, multiplies the result
    by its `"silu"` or `"sigmoid"`.
    """
    if runs_native(x, weight, gate):
        return call(_rms_norm, x, weight, eps, zero_centered, gate, gate_activation)

    _check(x, weight, eps, gate, gate_activation)
    out = widen(x)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps)
    out = out * (1 + widen(weight) if zero_centered else weight)
    if gate is not None:
        out = out * (F.silu if gate_activation == "silu" else torch.sigmoid)(widen(gate))
    return out.to(x.dtype).contiguous()


class RMSNorm(CustomOp):
    """See `rms_norm`. It starts with a scale of one."""

    def __init__(
        self,
        features: int,
        eps: float = 1e-6,
        zero_centered: bool = False,
        gate_activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_options(eps, gate_activation)
        self.eps = eps
        self.zero_centered = zero_centered
        self.gate_activation = gate_activation
        start = 0.0 if zero_centered else 1.0
        self.weight = nn.Parameter(torch.full((features,), start, device=device, dtype=dtype))

    def forward_cpu(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(
            x,
            self.weight,
            eps=self.eps,
            zero_centered=self.zero_centered,
            gate=gate,
            gate_activation=self.gate_activation,
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, zero_centered={self.zero_centered}"


def _check_options(eps: float, gate_activation: str) -> None:
    check_between("eps", eps, 0, 1e30)
    check_choice("gate_activation", gate_activation, "silu", "sigmoid")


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
