"""How a method is replaced on one module instance, and put back.

A `Replacement` sits in the instance's `__dict__`, where it hides the class's method. The module
keeps its class, parameters, children and hooks, and no other instance sees a change.
"""

import inspect
import weakref
from types import CodeType, MethodType
from typing import Any

from torch import nn

from .._core.fusing import EquivalentForward
from .._core.wrapping import wrap
from ..graph import NotEquivalent


class Replacement(EquivalentForward):
    """A callable that stands in for one method of one module."""

    method = "forward"

    def __init__(self, module: nn.Module, description: str) -> None:
        # Weak, so that dropping a patched model frees its weights without a garbage collection.
        self.module: Any = weakref.ref(module)
        self.description = description

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One that an old pickle names, and that has gone, changes nothing."""
        return self.stock(*args, **kwargs)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the method that the module's class defines."""
        module = self.module()
        return getattr(type(module), self.method)(module, *args, **kwargs)

    def bound_to(self, twin: nn.Module) -> "Replacement":
        """The same for a shallow copy of its module."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), module=weakref.ref(twin))
        return other

    @property
    def __code__(self) -> CodeType:
        """torch.export reads this from the `forward` of the module that it is given."""
        return getattr(type(self.module()), self.method).__code__

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers picks a model's inputs by this."""
        module = self.module()
        return inspect.signature(MethodType(getattr(type(module), self.method), module))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=weakref.ref(state["module"]))


def _set_state_and_rebind(stock: Any, module: nn.Module, state: Any) -> None:
    stock(module, state)
    _rebind(module)


def _rebind(module: nn.Module) -> nn.Module:
    """Or a shallow copy, as `copy.copy` and `nn.DataParallel` make, would run the original."""
    for slot, value in list(vars(module).items()):
        # While a pickle is read, the replacement may not have its state yet.
        if isinstance(value, Replacement) and vars(value) and value.module() is not module:
            own = vars(module)[slot] = object.__new__(type(value))
            own.__setstate__({**value.__getstate__(), "module": module})
    return module


wrap(nn.Module, "__setstate__", _set_state_and_rebind)
wrap(nn.Module, "_replicate_for_data_parallel", lambda stock, module: _rebind(stock(module)))


def installed(module: nn.Module) -> Replacement | None:
    return next((value for value in vars(module).values() if isinstance(value, Replacement)), None)


def install(replacement: Replacement) -> None:
    module = replacement.module()
    if is_overridden(module, replacement.method):
        raise NotEquivalent(f"other code has replaced its {replacement.method}")
    vars(module)[_slot(module, replacement.method)] = replacement


def uninstall(module: nn.Module) -> None:
    for slot, value in list(vars(module).items()):
        if not isinstance(value, Replacement):
            continue
        if slot == value.method:
            del vars(module)[slot]
        else:  # a wrapper moved it here and goes on calling it
            vars(module)[slot] = MethodType(getattr(type(module), value.method), module)


def is_overridden(module: nn.Module, method: str = "forward") -> bool:
    """Whether this instance runs somebody else's code in place of its class's method."""
    current = vars(module).get(_slot(module, method))
    if current is None or isinstance(current, Replacement):
        return False
    return getattr(current, "__func__", None) is not getattr(type(module), method)


def _slot(module: nn.Module, method: str) -> str:
    # accelerate's offloading wraps `forward` and keeps the real one under another name.
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method
