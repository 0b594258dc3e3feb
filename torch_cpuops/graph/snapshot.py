"""All that a model's code can read, so that a recording is known to hold without making another."""

from collections.abc import Iterable
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import filterfalse
from numbers import Number
from operator import itemgetter
from pathlib import PurePath
from re import Pattern
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.fusing import EquivalentForward
from .._core.watching import CodeWatch, comes_from_library, is_library

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_VALUES = (Enum, type, Number, PurePath, Pattern, range, slice)
_HOOKS = itemgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_UNREAD = frozenset(name for name in vars(nn.Module()) if "hook" in name or "persistent" in name)


class Snapshot:
    """A model's settings as plain `facts`, which keep nothing of it alive, and its `tensors`.

    Two with equal facts have tensors of the same form at the same places.
    """

    def __init__(self, model: nn.Module) -> None:
        self.facts: list[Any] = []
        self.tensors: list[Tensor] = []
        self.classes: set[type] = set()  # of the modules
        self.has_foreign_parts = False  # such as a function, which may read anything at all
        self._seen: dict[int, int] = {}
        self._other_classes: set[type] = {Tensor}
        self.add([model])
        self._add_classes()

    def add(self, items: Iterable[Any]) -> None:
        note, seen = self.facts.append, self._seen
        for x in items:
            if type(x) in _PLAIN:
                note(x)
            elif type(x) is dict and not x:  # as most of a module's are
                note(())
            elif id(x) in seen:
                note(seen[id(x)])
            else:
                seen[id(x)] = len(self.facts)
                note(type(x))
                self._add(x)

    def _add(self, x: Any) -> None:
        if isinstance(x, nn.Module):
            self._add_module(x)
        elif isinstance(x, Tensor):
            self.facts += x.shape, x.dtype, x.is_cpu
            self.tensors.append(x)
            self._add_named(vars(x))  # A packed weight has its bytes there.
        elif isinstance(x, dict):
            self._add_named(x)
        elif isinstance(x, list | tuple | set | frozenset):
            self.facts.append(len(x))
            self.add(x)
        elif isinstance(x, _VALUES):
            self.facts.append(x)
        elif is_dataclass(x) or isinstance(x, SimpleNamespace):
            self._other_classes.add(type(x))
            self._add_named(getattr(x, "__dict__", {}))
        elif isinstance(x, partial):
            self.add((x.func, *x.args, x.keywords))
        elif callable(x) and not isinstance(x, EquivalentForward):
            function = x.__func__ if isinstance(x, MethodType) else x
            self.facts.append(id(function))
            self.has_foreign_parts |= not comes_from_library(function)
        else:
            self.has_foreign_parts |= not is_library(type(x).__module__)

    def _add_classes(self) -> None:
        bases = {base for each in self.classes | self._other_classes for base in each.__mro__}
        for base in sorted((each for each in bases if is_library(each.__module__)), key=id):
            own = [x for name, x in vars(base).items() if not name.startswith("__")]
            self.facts += [x if type(x) in _PLAIN else id(x) for x in own]
            getters = (x.fget for x in own if type(x) is property)
            self.has_foreign_parts |= not all(map(comes_from_library, filter(None, getters)))

    def _add_named(self, named: dict[Any, Any]) -> None:
        self.facts.append(tuple(named))
        self.add(named.values())

    def _add_module(self, module: nn.Module) -> None:
        own = vars(module)
        self.classes.add(type(module))
        self.facts += map(tuple, _HOOKS(own))  # They are refused, whatever they do.
        names = tuple(filterfalse(_UNREAD.__contains__, own))
        self.facts.append(names)
        self.add(map(own.__getitem__, names))


class Code:
    """The code of some modules' classes, and other functions that they reach."""

    def __init__(self, classes: set[type], functions: Iterable[tuple[Any, str]]) -> None:
        bases = {base for each in classes for base in each.__mro__ if issubclass(base, nn.Module)}
        self._is_known = all(is_library(base.__module__) for base in bases)
        methods = [(each, name) for each in classes for name in ("forward", "__call__")]
        self._watches = [CodeWatch(*each) for each in (*methods, *functions) if self._is_known]

    def holds(self) -> bool:
        """Whether it is the libraries' own, as it was. Only that is known to keep no state."""
        return self._is_known and all(watch.holds() for watch in self._watches)
