"""Tells quickly whether anything was done to a tree of modules."""

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import nn

from .._dispatch import hook_tables

_dtype_of = attrgetter("dtype")
# Most of a module's attributes are torch's own, and not worth the cache misses.
_BOOKKEEPING = frozenset(vars(nn.Module()))


class Snapshot:
    """Of all that lies below `root`: classes, attributes, children, tensors, dtypes and hooks.

    It does not look into tensors, and does not keep `root` itself alive.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = self._modules = list(root.modules())[1:]
        self._parameters = list(root.parameters())
        tables: list[dict[Any, Any]] = [root._modules]
        for module in modules:
            tables += [module._modules, module._parameters, module._buffers, *hook_tables(module)]
        tables += map(vars, modules)
        self._tables = list({id(table): table for table in tables}.values())
        entries = [
            (table, key) for table in self._tables for key in table if key not in _BOOKKEEPING
        ]
        self._holders, self._keys = zip(*entries, strict=True)
        self._sizes, self._seen = list(map(len, self._tables)), list(self._contents())

    def is_current(self) -> bool:
        if list(map(len, self._tables)) != self._sizes:
            return False
        return all(map(is_, self._contents(), self._seen))

    def _contents(self) -> Iterator[Any]:
        return chain(
            map(dict.get, self._holders, self._keys),
            map(type, self._modules),
            map(_dtype_of, self._parameters),
        )
