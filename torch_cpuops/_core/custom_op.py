"""The base class of the layers."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from . import fx
from .dispatch import KERNEL_DTYPES, disabled, uses_kernel
from .fusing import runs_own_code


class CustomOp(nn.Module):
    """A layer with a CPU kernel and a composite of PyTorch calls, chosen anew for each call.

    A subclass defines `forward_native`, `forward_cpu` or both. One whose `forward_cpu` only calls
    this package's functions gets their composites as its `forward_native`.
    """

    _takes_input_by_name = False  # as `input=`, like the layer of torch's that it stands for

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if type(args) is not tuple:  # torch.fx traces this layer alone
            has_kernel = type(self).forward_cpu is not CustomOp.forward_cpu
            method = self.forward_cpu if has_kernel else self.forward_native
            args, kwargs = fx.name_inputs(method, args, kwargs)
        elif kwargs and not args and self._takes_input_by_name and "input" in kwargs:
            args = (kwargs.pop("input"),)
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, Tensor):
                if not (
                    value.is_cpu and (value.dtype in KERNEL_DTYPES or not value.is_floating_point())
                ):
                    return self.forward_native(*args, **kwargs)
            elif isinstance(value, Proxy):
                return _record(self, args, kwargs)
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

    @property
    def traced_layer(self) -> "CustomOp":
        """How a `torch.fx` graph of this layer alone refers to it."""
        return self


OWN_FORWARD = CustomOp.forward  # A fused call must not skip one that a library puts in its place.


def forward_like(dense: Any) -> Any:
    """`CustomOp.forward` with that class's signature, by which `torch.export` names the inputs."""

    @functools.wraps(dense.forward)
    def forward(self: CustomOp, *args: Any, **kwargs: Any) -> Any:
        return CustomOp.forward(self, *args, **kwargs)

    return forward


def _record(layer: CustomOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(layer).forward is CustomOp.forward and runs_own_code(layer):
        return fx.record_module(layer, *args, **kwargs)
    # The graph already holds what the hooks or the outer `forward` do.
    return fx.record_on_module(bare_forward, layer, *args, **kwargs)


def bare_forward(layer: CustomOp, /, *args: Any, **kwargs: Any) -> Any:
    """Pickled graphs name this."""
    return CustomOp.forward(layer, *args, **kwargs)
