"""Activation modules on their own: the composite GELUs, and gated ones such as `SituAndMul`."""

import re
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core.dispatch import is_dense_on_cpu
from ...graph import (
    Activation,
    NotEquivalent,
    failure_means,
    identify_fused,
    identify_gated,
    identify_gelu,
    noise,
)
from ..probing import argument_names, is_stateless, twin
from ..replacement import is_overridden
from ..shortcut import Shortcut

# A name only nominates a module; its values decide.
_NOMINATED = re.compile(r"gelu|glu(?!e)|situ|and_?mul", re.IGNORECASE)


class KernelActivation(Shortcut):
    def __init__(self, module: nn.Module, activation: Activation, arity: int) -> None:
        super().__init__(module, str(activation), [name for name, _ in module.named_children()])
        self.activation = activation
        self.arity = arity

    def __call__(self, *args: Tensor, **kwargs: Any) -> Tensor:
        if (
            len(args) == self.arity
            and not kwargs
            and all(is_dense_on_cpu(x) for x in args)
            and self.can_bypass(self.module())
        ):
            return self.activation(*args)
        return self.fall_back(*args, **kwargs)


def recognise(module: nn.Module) -> Shortcut | None:
    if not (_NOMINATED.search(type(module).__name__) and is_stateless(module)):
        return None
    if any(is_overridden(part) for part in module.modules()):
        raise NotEquivalent("other code has replaced its forward")
    arity = len(argument_names(module))
    with failure_means("it does not run as an activation"):
        activation = _identify(twin(module), arity)
    if activation is None:
        raise NotEquivalent("its values are not those of GELU, SwiGLU, GeGLU or SiTU")
    return KernelActivation(module, activation, arity)


def _identify(stock: nn.Module, arity: int) -> Activation | None:
    if arity != 1:
        return identify_gated(stock.forward) if arity == 2 else None
    x = noise(1, 2, 4)
    with _CallCounter() as counter:
        out = stock.forward(x)
    if out.shape != x.shape:
        return identify_fused(stock.forward)
    if counter.calls == 1:
        raise NotEquivalent("it is a single PyTorch kernel already")
    return identify_gelu(stock.forward)


class _CallCounter(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return func(*args, **(kwargs or {}))
