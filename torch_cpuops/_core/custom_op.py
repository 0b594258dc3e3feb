"""The base class of the layers."""

from itertools import chain
from typing import Any

from torch import Tensor, nn

from .dispatch import KERNEL_DTYPES, disabled, uses_kernel


class CustomOp(nn.Module):
    """A layer with a CPU kernel and a composite of PyTorch calls, chosen anew for each call.

    A subclass defines `forward_native`, `forward_cpu` or both. One whose `forward_cpu` only calls
    this package's functions gets their composites as its `forward_native`.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for value in chain(args, kwargs.values()):
            if isinstance(value, Tensor) and not (
                value.is_cpu and (value.dtype in KERNEL_DTYPES or not value.is_floating_point())
            ):
                return self.forward_native(*args, **kwargs)
        return (self.forward_cpu if uses_kernel() else self.forward_native)(*args, **kwargs)

    def forward_cpu(self, *args: Any, **kwargs: Any) -> Any:
        """Run the kernel."""
        if type(self).forward_native is CustomOp.forward_native:
            raise NotImplementedError(f"{type(self).__name__} needs forward_cpu or forward_native")
        return self.forward_native(*args, **kwargs)

    def forward_native(self, *args: Any, **kwargs: Any) -> Any:
        """Run the composite, on any device."""
        with disabled():
            return self.forward_cpu(*args, **kwargs)
