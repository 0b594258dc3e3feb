"""A projection and its gate in one module, as diffusers' `GEGLU` and `SwiGLU` are."""

import re
from typing import Any

from torch import Tensor, nn

from ..._core.dispatch import is_dense_on_cpu
from ..._core.fx import is_traced
from ...graph import Activation, NotEquivalent, failure_means, identify_fused
from ..probing import is_stateless, own_tensors, settings, twin
from ..replacement import is_overridden
from ..shortcut import Shortcut

_NOMINATED = re.compile(r"glu(?!e)", re.IGNORECASE)


class GatedProjection(Shortcut):
    def __init__(self, module: nn.Module, projection: str, activation: Activation) -> None:
        bypassed = [name for name, _ in module.named_children() if name != projection]
        super().__init__(module, str(activation), bypassed)
        self.projection = projection
        self.activation = activation

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        module = self.module()
        if (
            len(args) == 1
            and not kwargs
            and (is_dense_on_cpu(args[0]) or is_traced(*args))
            and self.can_bypass(module)
        ):
            return self.activation(module._modules[self.projection](*args))
        return self.stock(*args, **kwargs)


def recognise(module: nn.Module) -> Shortcut | None:
    if not _NOMINATED.search(type(module).__name__):
        return None
    projections = [name for name, child in module.named_children() if not is_stateless(child)]
    if len(projections) != 1:
        return None
    (name,) = projections
    if own_tensors(module):
        raise NotEquivalent("it has weights of its own besides its projection")
    if any(is_overridden(child) for n, child in module.named_children() if n != name):
        raise NotEquivalent("other code has replaced its activation's forward")
    with failure_means("it does more than project and gate"):
        activation = identify_fused(lambda both: _gate(module, name, both, training=True))
        in_eval = identify_fused(lambda both: _gate(module, name, both, training=False))
    if activation is None or not activation.equals(in_eval):
        raise NotEquivalent("its gate is not plain SwiGLU, GeGLU or SiTU")
    return GatedProjection(module, name, activation)


def _gate(module: nn.Module, projection: str, both: Tensor, training: bool) -> Tensor:
    """The module's result if its projection gives `both`."""
    stock, x = twin(module), both.new_ones(*both.shape[:-1], 3)
    stock._modules[projection] = _Stub(x, both)
    before = settings(stock.train(training))
    result = stock.forward(x)
    if settings(stock) != before or x._version:
        raise NotEquivalent("its forward changes something besides its result")
    return result


class _Stub(nn.Module):
    def __init__(self, x: Tensor, result: Tensor) -> None:
        super().__init__()
        self.x, self.results = x, [result]

    def forward(self, x: Tensor) -> Tensor:
        if x is not self.x:
            raise NotEquivalent("it computes before its projection")
        return self.results.pop().clone()
