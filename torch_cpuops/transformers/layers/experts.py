"""Routed experts, whose shared implementations gate through the method `_apply_gate`."""

import inspect

from torch import Tensor, nn

from ..._core.dispatch import is_dense_on_cpu
from ..._core.fx import is_traced
from ...graph import Activation, NotEquivalent, failure_means, identify_fused
from ...models import Shortcut, is_overridden, is_stateless, twin


class ExpertGate(Shortcut):
    method = "_apply_gate"

    def __init__(self, module: nn.Module, activation: Activation, bypassed: list[str]) -> None:
        super().__init__(module, str(activation), bypassed)
        self.activation = activation

    def __call__(self, gate_up: Tensor) -> Tensor:
        if (is_dense_on_cpu(gate_up) or is_traced(gate_up)) and self.can_bypass(self.module()):
            return self.activation(gate_up)
        return self.stock(gate_up)


def recognise(module: nn.Module) -> Shortcut | None:
    if not (hasattr(type(module), ExpertGate.method) and getattr(module, "has_gate", True)):
        return None
    if _loops_without_gate(module):
        raise NotEquivalent("its eager loop has no gate to replace; grouped_mm, the default, has")
    bypassed = [name for name, child in module.named_children() if is_stateless(child)]
    if any(is_overridden(module.get_submodule(name)) for name in bypassed):
        raise NotEquivalent("other code has replaced its activation's forward")
    with failure_means("its gate depends on more than the projected tokens"):
        activation = identify_fused(twin(module)._apply_gate)
    if activation is None:
        raise NotEquivalent("its gate is not plain SwiGLU, GeGLU or SiTU: it clamps or interleaves")
    return ExpertGate(module, activation, bypassed)


def _loops_without_gate(module: nn.Module) -> bool:
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    loop = inspect.unwrap(type(module).forward)
    return implementation in (None, "eager") and ExpertGate.method not in loop.__code__.co_names
