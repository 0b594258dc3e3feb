"""What the MLP and experts ops compute between their products, as PyTorch calls."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_between, check_choice
from ..activations import gelu_and_mul, silu_and_mul, situ_glu

_GELUS = "gelu_none", "gelu_tanh", "gelu_quick"
_NAMES = "silu", "situ", *_GELUS, "relu", "relu2", "sigmoid", "tanh"


class Curve(NamedTuple):
    """The ops' arguments of these names."""

    activation: str
    beta: float = 4.0
    linear_beta: float | None = 25.0
    alpha: float = 1.0
    gate_limit: float | None = None
    up_limit: float | None = None
    up_offset: float = 0.0

    @property
    def has_clamps(self) -> bool:
        has_limit = self.gate_limit is not None or self.up_limit is not None
        return has_limit or self.alpha != 1 or self.up_offset != 0

    def check(self) -> None:
        check_choice("activation", self.activation, *_NAMES)
        if self.activation == "tanh":
            check_between("beta", self.beta, 1e-30, 1e30)
        if not self.has_clamps:
            return
        if self.activation != "silu":
            raise ValueError(
                "activation must be 'silu' to take alpha, gate_limit, up_limit or up_offset"
            )
        check_between("alpha", self.alpha, 1e-30, 1e30)
        check_between("up_offset", self.up_offset, -1e30, 1e30)
        for name, limit in (("gate_limit", self.gate_limit), ("up_limit", self.up_limit)):
            if limit is not None:
                check_between(name, limit, 1e-30, 1e30)

    def __call__(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        """The curve of `x`, times `up` if there is one."""
        name, linear_beta = self.activation, self.linear_beta
        if up is None:
            up, linear_beta = torch.ones_like(x), None
        if self.has_clamps:
            x = x if self.gate_limit is None else x.clamp(max=self.gate_limit)
            up = up if self.up_limit is None else up.clamp(-self.up_limit, self.up_limit)
            return x * torch.sigmoid(self.alpha * x) * (up + self.up_offset)
        if name == "silu":
            return silu_and_mul(x, up)
        if name == "situ":
            return situ_glu(x, up, beta=self.beta, linear_beta=linear_beta)
        if name in _GELUS:
            return gelu_and_mul(x, up, approximate=name.removeprefix("gelu_"))
        if name == "tanh":
            return self.beta * torch.tanh(x / self.beta) * up
        if name == "sigmoid":
            return x.sigmoid() * up
        return (x.relu() if name == "relu" else x.relu().square()) * up
