"""Notices that somebody has replaced code which a kernel stands in for.

Libraries assign to a class's `forward`, to a function of a modeling file, or to one of torch's. A
`CodeWatch` notes what each name that a function reaches stands for, and later compares identities.
That takes some 50 ns for each, and `torch.compile` turns the comparisons into guards.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

# A function from anywhere else, found in a class or a module of these, was put there by others.
_LIBRARIES = ("torch", "torch_cpuops", "transformers", "kernels", "diffusers", "peft")


class CodeWatch:
    """Of a function, and of all that it reaches by name in its own file and in modules."""

    def __init__(self, holder: Any, name: str) -> None:
        """`holder` is the class or the Python module that has the function."""
        self.holder, self.name = holder, name
        self.intruder: str | None = None  # what had been replaced already
        self.methods: list[tuple[str, Any]] = []  # which it calls through `self`
        self.bindings: list[tuple[Any, str, Any]] = []
        self._followed: set[Any] = set()
        self.function = getattr(holder, name)
        self._admit(holder, name, self.function)
        self._follow(self.function, _scope_of(self.function))

    def holds(self, module: nn.Module | None = None) -> bool:
        """Whether all is as it was, for this instance of the class."""
        holder = self.holder if module is None else type(module)
        if self.intruder is not None or getattr(holder, self.name) is not self.function:
            return False
        for name, method in self.methods:
            if getattr(holder, name, None) is not method or (
                module is not None and name in module.__dict__
            ):
                return False
        for holder, name, value in self.bindings:  # noqa: SIM110 (a generator would double the time)
            if getattr(holder, name, None) is not value:
                return False
        return True

    def _follow(self, function: Any, scope: dict[str, Any]) -> None:
        if isinstance(function, nn.Module):  # The `kernels` package wraps functions in these.
            function = type(function).forward
        if not isinstance(function, FunctionType) or function in self._followed:
            return
        self._followed.add(function)
        for inner in _held_by(function):
            self._follow(inner, scope)
        if function.__globals__ is not scope:
            return
        names = sorted(set(_names_in(function.__code__)))
        if (file := sys.modules.get(scope.get("__name__", ""))) and vars(file) is scope:
            self._read(file, names, scope)
        if isinstance(self.holder, type):
            self._read_methods(names)

    def _read(self, file: ModuleType, names: list[str], scope: dict[str, Any]) -> None:
        for name in (name for name in names if name in vars(file)):
            value, is_own = vars(file)[name], vars(file) is scope
            if isinstance(value, ModuleType):
                visit = value, tuple(names)
                if visit not in self._followed and not _is_standard(value.__name__):
                    self._followed.add(visit)
                    self._read(value, names, scope)
                if is_own:
                    self._bind(file, name, value)
            elif callable(value) and not isinstance(value, type):
                self._bind(file, name, value)
                self._admit(file, name, value)
                self._follow(value, scope)
            elif is_own and (value is None or isinstance(value, type | int | float | str)):
                self._bind(file, name, value)

    def _read_methods(self, names: list[str]) -> None:
        classes = [each for each in self.holder.__mro__ if each not in nn.Module.__mro__]
        for name in names:
            owners = [each for each in classes if name in vars(each)]
            for index, owner in enumerate(owners):
                if not isinstance(method := getattr(owner, name, None), FunctionType):
                    continue
                if index:  # which `super()` finds
                    self._bind(owner, name, method)
                elif name != self.name and name not in dict(self.methods):
                    self.methods.append((name, method))
                self._admit(owner, name, method)
                self._follow(method, _scope_of(method))

    def _bind(self, holder: Any, name: str, value: Any) -> None:
        if not any(holder is other and name == known for other, known, _ in self.bindings):
            self.bindings.append((holder, name, value))

    def _admit(self, holder: Any, name: str, function: Any) -> None:
        """A wrapper may do more than a probe shows, such as count calls or wait for a switch."""
        if isinstance(holder, type):
            holder = next((each for each in holder.__mro__ if name in vars(each)), holder)
        place = holder.__module__ if isinstance(holder, type) else holder.__name__
        if is_library(place) and not comes_from_library(function):
            self.intruder = self.intruder or f"{holder.__name__}.{name}"


def _scope_of(function: Any) -> dict[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})


def _held_by(function: FunctionType) -> Iterator[Any]:
    """What a decorator wraps is among these."""
    yield getattr(function, "__wrapped__", None)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def comes_from_library(function: Any) -> bool:
    """`functools.wraps` copies a function's `__module__`, but not its globals."""
    if isinstance(function, FunctionType):
        home = function.__globals__.get("__name__", "")
    elif inspect.isbuiltin(function):
        return True
    else:
        home = type(function).__module__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return is_library(home)
    return (is_library(home) or _is_standard(home)) and comes_from_library(inner)


def is_all_libraries(function: Any) -> bool:
    """Also of the functions that its closure combines."""
    held = _held_by(function) if isinstance(function, FunctionType) else ()
    parts = [x for each in held for x in (each if isinstance(each, tuple | list) else [each])]
    return comes_from_library(function) and all(is_all_libraries(x) for x in parts if callable(x))


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names
