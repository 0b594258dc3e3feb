"""The activations as layers. The gated ones take one packed tensor, or gate and up."""

from torch import Tensor

from .._core.custom_op import CustomOp
from .composite import check_approximate, check_caps
from .functions import gelu, gelu_and_mul, silu_and_mul, situ_glu


class SiluAndMul(CustomOp):
    """See `silu_and_mul`."""

    def __init__(self, swapped: bool = False) -> None:
        super().__init__()
        self.swapped = swapped

    def forward_cpu(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        return silu_and_mul(x, up, swapped=self.swapped)

    def extra_repr(self) -> str:
        return f"swapped={self.swapped}"


class SituGLU(CustomOp):
    """See `situ_glu`."""

    def __init__(
        self, beta: float = 4.0, linear_beta: float | None = 25.0, swapped: bool = False
    ) -> None:
        super().__init__()
        check_caps(beta, linear_beta)
        self.beta = beta
        self.linear_beta = linear_beta
        self.swapped = swapped

    def forward_cpu(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        return situ_glu(x, up, beta=self.beta, linear_beta=self.linear_beta, swapped=self.swapped)

    def extra_repr(self) -> str:
        return f"beta={self.beta}, linear_beta={self.linear_beta}, swapped={self.swapped}"


class GeluAndMul(CustomOp):
    """See `gelu_and_mul`."""

    def __init__(self, approximate: str = "none", swapped: bool = False) -> None:
        super().__init__()
        check_approximate(approximate)
        self.approximate = approximate
        self.swapped = swapped

    def forward_cpu(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        return gelu_and_mul(x, up, approximate=self.approximate, swapped=self.swapped)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}, swapped={self.swapped}"


class GELU(CustomOp):
    """See `gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        check_approximate(approximate)
        self.approximate = approximate

    def forward_cpu(self, x: Tensor) -> Tensor:
        return gelu(x, approximate=self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
