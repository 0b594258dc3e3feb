"""A replacement that skips some of a module's code, for as long as that is what was probed."""

import inspect
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn

from .._core.fusing import may_fuse, runs_own_code
from .._core.fx import is_traced, record_module
from .._core.watching import CodeWatch
from ..graph import NotEquivalent
from .replacement import Replacement


class Shortcut(Replacement):
    """What `patch` installs and reports. Each call asks `can_bypass`, or runs the stock code."""

    settings: Sequence[tuple[Any, str, Any]] = ()  # what the probes saw: holder, name and value
    code: Sequence[tuple[Any, CodeWatch]] | None  # None in a copy of one whose code had changed

    def __init__(self, module: nn.Module, description: str, bypassed: Sequence[str] = ()) -> None:
        """`bypassed` names the children that the kernel makes needless."""
        super().__init__(module, description)
        self.bypassed = {name: module.get_submodule(name) for name in bypassed}
        self.settings = [
            (None if holder is module else holder, name, value)
            for part, method in self._skipped()
            for holder, name, value in _settings(module if part is None else part, method)
        ]
        self._watch(module)
        if not self.has_probed_code(module):
            intruder = next((each.intruder for _, each in self.code or () if each.intruder), None)
            raise NotEquivalent(f"other code has replaced {intruder or 'one of its methods'}")

    def _skipped(self) -> list[tuple[Any, str]]:
        """Each module with the method that does not run. None stands for its own."""
        parts = [part for child in self.bypassed.values() for part in child.modules()]
        return [(None, self.method), *((part, "forward") for part in parts)]

    def _watch(self, module: nn.Module) -> None:
        self.code = [
            (part, CodeWatch(type(module if part is None else part), method))
            for part, method in self._skipped()
        ]

    @property
    def kernel(self) -> str:
        """Its name in `patch(only=...)`, with which every description starts."""
        return re.split(r"\W", self.description)[0]

    def fall_back(self, *args: Any, **kwargs: Any) -> Any:
        """`stock`, but `torch.fx` gets a call of the module, which chooses when it has tensors."""
        if is_traced(*args, *kwargs.values()) and runs_own_code(self.module()):
            return record_module(self.module(), *args, **kwargs)
        return self.stock(*args, **kwargs)

    def can_bypass(self, module: nn.Module) -> bool:
        """Whether its settings, its code and the bypassed children are as they were probed."""
        for holder, name, value in self.settings:
            found = getattr(module if holder is None else holder, name, None)
            if found != value and not _are_equal_partials(found, value):
                return False
        for name, child in self.bypassed.items():
            if module._modules.get(name) is not child or not may_fuse(child):
                return False
        return self.has_probed_code(module)

    def has_probed_code(self, module: nn.Module) -> bool:
        for part, watch in self.code or ():
            if not watch.holds(module if part is None else part):
                return False
        return self.code is not None

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["code"]  # Functions are of one process.
        return {**state, "is_outdated": not self.has_probed_code(state["module"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.code = None
        if not vars(self).pop("is_outdated", False):
            self._watch(state["module"])


def _are_equal_partials(a: Any, b: Any) -> bool:
    """Under `torch.compile`, one does not even equal itself."""
    if not (isinstance(a, partial) and isinstance(b, partial)):
        return False
    return (a.func, a.args, a.keywords) == (b.func, b.args, b.keywords)


def _settings(module: nn.Module, method: str) -> Iterator[tuple[Any, str, Any]]:
    """The numbers, names and functions that a method may read, such as a clamp's limit."""
    code = getattr(inspect.unwrap(getattr(type(module), method)), "__code__", None)
    named = {*getattr(code, "co_names", ())}
    own = {name for name in vars(module) if not name.startswith("_")} - {"training"}
    config = vars(module).get("config") if "config" in named else None
    for holder, names in ((module, own | (named - {"training"})), (config, named)):
        for name in sorted(names):
            value = inspect.getattr_static(holder, name, ...)
            is_function = holder is module and name in own & named and callable(value)
            is_plain = value is None or type(value) in (bool, int, float, str)
            if holder is not None and (is_plain or (is_function and name != method)):
                yield holder, name, value
