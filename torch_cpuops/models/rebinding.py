"""A private copy of a method that calls other functions under the same global names.

transformers' layers call module-level functions. Assigning to those would change every model in
the process, and a rewritten `forward` would have to follow each family and release. A copy of the
method with its own globals is still the model's own code, for one instance.
"""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

from ..graph import NotEquivalent


def globals_used(method: Any) -> dict[str, Any]:
    """The module-level objects that a method, under its decorators, refers to by name."""
    function = inspect.unwrap(method)
    if not isinstance(function, FunctionType):
        return {}
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def rebind(method: Any, functions: Mapping[str, Callable[..., Any]]) -> FunctionType:
    """Copies `method` and its decorators, with `functions` hiding the globals of those names."""
    inner = getattr(method, "__wrapped__", None)
    if inner is None:
        scope = {**method.__globals__, **functions}
        # Given a module's name, torch.compile would look the globals up in that module instead.
        del scope["__name__"]
        return _copy(method, scope, method.__closure__)

    rebound = rebind(inner, functions)
    if method.__globals__["__name__"].startswith("kernels."):
        return rebound  # this decorator only redirects the very functions that are now hidden
    cells = method.__closure__ or ()
    if not any(cell.cell_contents is inner for cell in cells):
        raise NotEquivalent(f"a decorator hides its {method.__name__}")
    closure = tuple(CellType(rebound) if cell.cell_contents is inner else cell for cell in cells)
    return _copy(method, method.__globals__, closure)


def _copy(
    function: FunctionType, scope: dict[str, Any], closure: tuple[CellType, ...] | None
) -> FunctionType:
    # torch.compile keeps its results on the code object, so the copy needs its own.
    code = function.__code__.replace(co_name=f"cpuops_{function.__code__.co_name}")
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
