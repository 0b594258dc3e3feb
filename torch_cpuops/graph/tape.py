"""What a recording holds: calls of torch's functions on values, in regions such as layers.

It holds no tensor of the model, so keeping it keeps no weights alive.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any

import torch

Path = tuple[Any, ...]  # the indices and keys that lead into nested arguments
_SEQUENCES, _SCALARS = (tuple, list), frozenset({type(None), bool, int, float, str})


class Source(IntEnum):
    """What a value depends on. A result has the greatest of its inputs'."""

    CONSTANT = 0
    POSITIONS = 1
    TOKENS = 2


class CacheLayer(int):
    """Recorded as a constant, like a weight, so that layers which do the same are equal."""


@dataclass(eq=False, slots=True)
class Value:
    region: int
    index: int  # in that
    source: Source
    kind: type
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    node: "Node | None" = None  # None if it comes from outside its region

    def __repr__(self) -> str:
        return f"%{self.index}"


@dataclass(eq=False, slots=True)
class Node:
    function: Any  # or the `Region` that it calls
    args: tuple[Any, ...]  # with values in place of tensors
    kwargs: dict[str, Any]
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    is_stale: bool = False  # an input was written through another view

    @property
    def name(self) -> str:
        return "call" if isinstance(self.function, Region) else name_of(self.function)

    def named(self) -> dict[str, Any]:
        """A call of one of `torch.ops`, with the defaults."""
        return named_arguments(self.function, self.args, self.kwargs)


@dataclass(eq=False)
class Region:
    name: str
    number: int  # in its recording
    nodes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    arguments: dict[Path, Value] = field(default_factory=dict)  # those that are no constants
    results: dict[Path, Value] = field(default_factory=dict)
    refusal: str | None = None
    # What only a table may do, since its own code runs at each step.
    liberty: str | None = None
    follows_weights: bool = False  # their values show in it, not only their form
    writes_arguments: bool = False  # as into a dictionary that later layers read

    def key(self) -> Hashable:
        """Equal for regions that do the same, to other constants."""
        functions = [getattr(node.function, "number", node.function) for node in self.nodes]
        calls = [(node.args, node.kwargs, node.outputs, node.is_stale) for node in self.nodes]
        forms = [(value.source, value.kind, value.shape, value.dtype) for value in self.values]
        ends = self.arguments, self.results, self.liberty
        return *functions, *forms, repr((calls, ends))


@cache
def name_of(function: Any) -> str:
    if str(function).startswith("cpuops."):
        return str(function).split(".")[1]
    if hasattr(function, "overloadpacket") or hasattr(function, "overloads"):
        return str(function)  # Another library's op may have any name.
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name == "__get__" else name


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, _SEQUENCES):
        for index, item in enumerate(tree):
            yield from leaves(item, (*path, index))
    elif type(tree) not in _SCALARS and isinstance(tree, Mapping):
        for key, item in tree.items():
            yield from leaves(item, (*path, key))
    else:
        yield path, tree


def at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Arguments with `change` applied to each leaf."""
    if isinstance(tree, _SEQUENCES):
        items = [mapped(item, change) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if type(tree) is dict:
        return {key: mapped(item, change) for key, item in tree.items()}
    return change(tree)
